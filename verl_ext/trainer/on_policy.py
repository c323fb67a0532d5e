"""Compute veRL's policy loss for a batch that gets a single update, with no separate pass for old log-probs.

The old log-probs are those of the weights before the update, whichever weights sampled. So the update's own will do
for stale episodes too, as long as their importance weights are computed from them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.utils.metric.utils import Metric
from verl.workers.utils.padding import response_from_nested, response_to_nested

LOG_PROB_GAP = "log_prob_gap_max"
"""The metric of the largest gap between a token's log-prob when sampled and when recomputed, before the update."""
FRESH = "fresh_mask"
"""If a batch has stale rows, this field is 0 for their tokens. Only the others show whether the sampler agrees."""


@dataclass(frozen=True)
class Correction:
    """These are the `rollout_is` and `rollout_is_threshold` of veRL's `algorithm.rollout_correction`."""

    level: str
    threshold: str | float


def log_prob_gap(recomputed: Any, data: TensorDict) -> float:
    gaps = (recomputed.values() - data["rollout_log_probs"].values()).abs() * data["response_mask"].values()
    return float((gaps * data[FRESH].values() if FRESH in data else gaps).max())


def take_current_as_old(model_output: dict[str, Any], data: TensorDict) -> None:
    data["old_log_probs"] = response_from_nested(model_output["log_probs"].detach(), data["response_mask"])


def with_current_as_old(
    loss: Callable[..., Any],
    model_output: dict[str, Any],
    data: TensorDict,
    dp_group: Any = None,
    correction: Correction | None = None,
) -> Any:
    """Return the loss with the current log-probs, detached, as the old ones.

    The sampler's own would not do: they come after top-k and top-p.
    """
    take_current_as_old(model_output, data)
    own = _weigh(data, correction) if correction else {}
    value, metrics = loss(model_output=model_output, data=data, dp_group=dp_group)
    return value, metrics | own | {LOG_PROB_GAP: Metric("max", log_prob_gap(data["old_log_probs"], data))}


def _weigh(data: TensorDict, correction: Correction) -> dict[str, Metric]:
    """Give a micro-batch veRL's importance weights, and return the totals that `correction_metrics` reads."""
    padded = data.select("old_log_probs", "rollout_log_probs", "response_mask").to_padded_tensor()
    mask = padded["response_mask"]
    log_ratio, weights = (padded["old_log_probs"] - padded["rollout_log_probs"]) * mask, torch.zeros_like(mask).float()
    if mask.any():  # A rank with too few micro-batches runs an empty one.
        weights, _ = compute_rollout_correction_weights(log_ratio, mask, correction.level, correction.threshold)
    data["rollout_is_weights"] = response_to_nested(weights, data["response_mask"])
    totals = {"tokens": mask.sum(), "weights": weights.sum(), "squares": (weights**2).sum(), "kl": -log_ratio.sum()}
    found = {f"correction/{name}": Metric("sum", float(total)) for name, total in totals.items()}
    return found | {"correction/max": Metric("max", float(weights.max()))}


def correction_metrics(totals: Mapping[str, float]) -> dict[str, float]:
    """Return veRL's main metrics of importance weights, over the tokens that a step trained on."""
    if not totals.get("squares"):
        return {}
    return {
        "rollout_corr/rollout_is_mean": totals["weights"] / totals["tokens"],
        "rollout_corr/rollout_is_max": totals["max"],
        "rollout_corr/rollout_is_eff_sample_size": totals["weights"] ** 2 / totals["squares"] / totals["tokens"],
        "rollout_corr/kl": totals["kl"] / totals["tokens"],
    }
