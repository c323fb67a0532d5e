# @package _global_
defaults:
  - override /env: qa

experiment: qa

data:
  max_prompt_length: 4096  # A note of MedCalc-Bench can have 3,000 tokens.
  max_response_length: 2048

actor_rollout_ref:
  actor:
    ppo_max_token_len_per_gpu: ${by_hardware:${hardware},6144,8192}

sft:
  data:
    max_length: 6144
    max_token_len_per_gpu: ${by_hardware:${hardware},6144,8192}
