# @package _global_
# GRPO's advantages, with a whole reply's ratio clipped.
defaults:
  - grpo
  - _self_

algo: gspo
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: gspo
    loss_agg_mode: seq-mean-token-mean
    clip_ratio_low: 3e-4
    clip_ratio_high: 4e-4
    # With one update a batch every ratio is 1, and nothing is ever clipped.
    ppo_mini_batch_size: ${largest_part:${data.train_batch_size}}
