# @package _global_
# Several nodes of a Ray cluster.
defaults:
  - node
  - _self_

trainer:
  nnodes: 2  # The command replaces this with the number that have free GPUs.
