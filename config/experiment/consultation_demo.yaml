# @package _global_
# What `make demo` runs, on `medrl data sample --easy`.
defaults:
  - override /env: consultation

experiment: consultation_demo
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  max_turns: 2

roles:
  doctor:
    max_tokens: 40
  patient:
    kind: scripted

data:
  train_batch_size: 6
  # The sample lists its six diseases in turn. A batch that lacks some teaches the doctor to name the others always.
  shuffle: false

actor_rollout_ref:
  actor:
    optim:
      lr: 3e-5

trainer:
  total_training_steps: 18
  test_freq: ${trainer.total_training_steps}

sft:
  data:
    train_batch_size: 6
  optim:
    lr: 2e-4
    lr_scheduler_type: cosine
  checkpoint:
    save_contents: [model]
  trainer:
    total_training_steps: 48
