# @package _global_
# MedSeRL's published settings, for a GPU. It had no referee: see docs/selfplay.md for what that allows.
defaults:
  - selfplay
  - _self_

experiment: medserl
model: Qwen/Qwen3-4B
small_gpu: {enable: false}  # The published settings stand.
token_caps: {follow: false}

roles:
  injector:
    max_tokens: 1024
  assessor:
    max_tokens: 1024
  referee:
    kind: null

data:
  train_batch_size: 64

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: ${gcd:16,${data.train_batch_size}}
    ppo_max_token_len_per_gpu: ${tokens_of:2,${data.max_prompt_length},${data.max_response_length}}
    optim:
      lr: 5e-7
      lr_warmup_steps: 0
  rollout:
    n: 1
    temperature: 0.7

trainer:
  total_epochs: 5

sft:
  model:
    lora_rank: 16
    lora_alpha: 32
    target_modules: all-linear
  optim:
    lr: 1e-4
