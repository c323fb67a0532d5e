# @package _global_
defaults:
  - override /env: rubric

experiment: rubric

data:
  max_prompt_length: 4096
  max_response_length: 2048

roles:
  responder:
    max_tokens: ${by_hardware:${hardware},256,1024}

actor_rollout_ref:
  actor:
    ppo_max_token_len_per_gpu: ${by_hardware:${hardware},6144,8192}

sft:
  data:
    max_length: 6144
    max_token_len_per_gpu: ${by_hardware:${hardware},6144,8192}
