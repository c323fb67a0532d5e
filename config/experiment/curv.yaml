# @package _global_
# CURV's published settings, for GPUs. The rewards keep MedRL's rules on negation, copies and empty sections.
defaults:
  - report
  - _self_

experiment: curv
model: Qwen/Qwen2.5-VL-3B-Instruct
small_gpu: {enable: false}  # The published settings stand.
token_caps: {follow: false}

env:
  accuracy:
    pathologies: 0.0
    entities: 0.7
    hedging: 0.3
  scorers:
    entities: radgraph
    pathologies: chexbert

data:
  train_batch_size: 16
  max_prompt_length: 2048
  max_response_length: 1536
  mm_processor_kwargs:
    max_pixels: 602112

actor_rollout_ref:
  actor:
    freeze_vision_tower: false
    ppo_max_token_len_per_gpu: 8192
    optim:
      lr: 1e-6
      lr_warmup_steps: 0
  rollout:
    n: 8
    temperature: 1.0
    top_p: 0.9
    top_k: 50

sft:
  data:
    mm_processor_kwargs:
      max_pixels: 602112
