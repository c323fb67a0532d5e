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

token_caps: {follow: false}

actor_rollout_ref:
  actor:
    optim:
      betas: [0.5, 0.999]  # With more momentum, one question can take over before the others are tried.
  rollout:
    n: 32  # A rare question is still tried. Equal replies are computed once, so this costs little.

trainer:
  total_training_steps: 22
  test_freq: ${trainer.total_training_steps}

sft:
  checkpoint:
    save_contents: [model]
  trainer:
    total_training_steps: 48
