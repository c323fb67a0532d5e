# @package _global_
# Questions about images: experiment=qa with a vision model.
defaults:
  - override /env: qa

experiment: vqa
model: ${default_models.vision}

env:
  image_sample: true

data:
  max_prompt_length: ${by_hardware:${hardware},1024,4608}
  max_response_length: 1024

actor_rollout_ref:
  actor:
    freeze_vision_tower: true
