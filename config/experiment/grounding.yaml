# @package _global_
defaults:
  - override /env: grounding

experiment: grounding
model: ${default_models.vision}

data:
  max_prompt_length: ${by_hardware:${hardware},1024,4608}
  max_response_length: 512

actor_rollout_ref:
  actor:
    freeze_vision_tower: true
