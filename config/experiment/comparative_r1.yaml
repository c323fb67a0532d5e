# @package _global_
# Comparative-R1's published settings, for GPUs. Its reward fails the audit: see docs/comparative.md.
defaults:
  - comparative
  - _self_

experiment: comparative_r1
model: Qwen/Qwen3-VL-2B-Instruct
small_gpu: {enable: false}  # The published settings stand.
token_caps: {follow: false}

env:
  rewards:
    unreadable: -0.5
    words_need_a_right_answer: false
    max_keyword_share: 1.0

data:
  train_batch_size: 32

actor_rollout_ref:
  actor:
    freeze_vision_tower: false
    optim:
      lr: 1e-6
      lr_warmup_steps: 0
  rollout:
    n: 4
    temperature: 0.7

trainer:
  save_freq: 5
  test_freq: 5
