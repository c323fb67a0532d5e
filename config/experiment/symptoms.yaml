# @package _global_
defaults:
  - override /env: symptoms

experiment: symptoms

data:
  max_response_length: 1024

actor_rollout_ref:
  rollout:
    temperature: 0.8
