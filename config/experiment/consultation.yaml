# @package _global_
defaults:
  - override /env: consultation

experiment: consultation

actor_rollout_ref:
  actor:
    optim:
      lr_warmup_steps_ratio: 0.1
  rollout:
    temperature: 0.8  # At 1, the gradients of stray tokens drown out those of the choice of question.
