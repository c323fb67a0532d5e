# @package _global_
defaults:
  - override /env: symptoms

experiment: symptoms

data:
  max_prompt_length: 2048  # The prompt lists every disease and symptom.
  max_response_length: 1024

actor_rollout_ref:
  actor:
    ppo_max_token_len_per_gpu: ${by_hardware:${hardware},3072,8192}
    optim:
      lr_warmup_steps_ratio: 0.1
  rollout:
    temperature: 0.8

sft:
  data:
    max_length: 3072
    max_token_len_per_gpu: ${by_hardware:${hardware},3072,8192}
