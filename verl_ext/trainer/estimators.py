"""Importing this module registers the two advantage estimators of DoctorAgent-RL that veRL lacks."""

from typing import Any

from torch import Tensor
from verl.trainer.ppo.core_algos import register_adv_est

_EPSILON = 1e-6  # As in veRL's GRPO.


@register_adv_est("brpo")
def batch_relative(token_level_rewards: Tensor, response_mask: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """Standardise each trajectory's reward across the batch. Padding rows have no tokens, and do not count."""
    rewards = token_level_rewards.sum(-1)
    real = rewards[response_mask.any(-1).bool()]
    # The mean of equal numbers can miss them by a rounding error, which dividing would blow up.
    spread = (rewards - real.mean()) / (real.std() + _EPSILON) if len(real.unique()) > 1 else 0 * rewards
    advantages = spread[:, None] * response_mask
    return advantages, advantages


@register_adv_est("apo")
def absolute(token_level_rewards: Tensor, response_mask: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """Use each trajectory's reward as its advantage, with no baseline."""
    advantages = token_level_rewards.sum(-1, keepdim=True) * response_mask
    return advantages, advantages
