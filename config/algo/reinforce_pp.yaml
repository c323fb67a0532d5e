# @package _global_
# REINFORCE++: returns whitened across the batch, with no critic and no groups. Its KL penalty is in the reward.
algo: reinforce_pp
algorithm:
  adv_estimator: reinforce_plus_plus
  use_kl_in_reward: true
  kl_ctrl:
    kl_coef: 1e-4
