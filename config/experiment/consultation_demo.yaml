# @package _global_
# What `make demo` runs, on `medrl data sample --easy`.
defaults:
  - consultation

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
  train_batch_size: 8

actor_rollout_ref:
  actor:
    optim:
      lr: 3e-5
      lr_warmup_steps: 3
      betas: [0.5, 0.999]  # With more momentum, one question can take over before the others are tried.
  rollout:
    n: 32  # A rare question is still tried. Equal replies are computed once, so this costs little.

trainer:
  total_training_steps: 22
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
