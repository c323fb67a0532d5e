# @package _global_
# PPO with a critic, and a KL penalty in the reward against the starting model.
algo: ppo
algorithm:
  adv_estimator: gae
  use_kl_in_reward: true
