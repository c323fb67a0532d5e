# @package _global_
defaults:
  - override /env: consultation

experiment: consultation

actor_rollout_ref:
  rollout:
    temperature: 0.8  # At 1, the gradients of stray tokens drown out those of the choice of question.
