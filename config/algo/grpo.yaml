# @package _global_
algo: grpo
algorithm:
  adv_estimator: grpo
actor_rollout_ref:
  rollout:
    n: 8
