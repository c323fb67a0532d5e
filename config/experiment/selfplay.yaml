# @package _global_
defaults:
  - override /algo: reinforce_pp
  - override /env: selfplay

experiment: selfplay
model: ${default_models.selfplay}

data:
  train_batch_size: 16
  max_prompt_length: 1024
  max_response_length: 1024

actor_rollout_ref:
  model:
    lora_rank: 16
    lora_alpha: 32
    target_modules: all-linear
  rollout:
    n: 4
