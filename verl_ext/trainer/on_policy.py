"""Compute veRL's policy loss for a batch that gets a single update, with no separate pass for old log-probs."""

from collections.abc import Callable
from typing import Any

from tensordict import TensorDict
from verl.utils.metric.utils import Metric
from verl.workers.utils.padding import response_from_nested

LOG_PROB_GAP = "log_prob_gap_max"
"""The metric of the largest gap between a token's log-prob when sampled and when recomputed, before the update."""


def log_prob_gap(recomputed: Any, data: TensorDict) -> float:
    gaps = (recomputed.values() - data["rollout_log_probs"].values()).abs()
    return float((gaps * data["response_mask"].values()).max())


def take_current_as_old(model_output: dict[str, Any], data: TensorDict) -> None:
    data["old_log_probs"] = response_from_nested(model_output["log_probs"].detach(), data["response_mask"])


def with_current_as_old(
    loss: Callable[..., Any], model_output: dict[str, Any], data: TensorDict, dp_group: Any = None
) -> Any:
    """Return the loss with the current log-probs, detached, as the old ones: the weights are those that sampled.

    The sampler's own would not do: they come after top-k and top-p.
    """
    take_current_as_old(model_output, data)
    value, metrics = loss(model_output=model_output, data=data, dp_group=dp_group)
    return value, metrics | {LOG_PROB_GAP: Metric("max", log_prob_gap(data["old_log_probs"], data))}
