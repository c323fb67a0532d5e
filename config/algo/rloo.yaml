# @package _global_
# Each reward less the mean of the rest of its group. Nothing is divided, so rewards keep their size.
defaults:
  - grpo
  - _self_

algo: rloo
algorithm:
  adv_estimator: rloo
