# @package _global_
defaults:
  - override /env: report

experiment: report
model: ${by_hardware:${hardware},HuggingFaceTB/SmolVLM-256M-Instruct,Qwen/Qwen3-VL-2B-Instruct}

data:
  max_prompt_length: ${by_hardware:${hardware},1024,4608}
  max_response_length: ${by_hardware:${hardware},256,1024}

actor_rollout_ref:
  actor:
    freeze_vision_tower: true
