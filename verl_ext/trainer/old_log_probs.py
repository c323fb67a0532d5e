"""The old log-probs of veRL's policy loss, where its own separate pass would be needless or wrong.

A batch that gets a single update needs no pass: see `with_current_as_old`. The old log-probs are those of the weights
before the update, whichever weights sampled. So the update's own will do for stale episodes too, as long as their
importance weights are computed from them.

With several updates in half precision, `recompute` uses the update's own micro-batches. Rounding depends on what is
computed together. From differently cut batches, the ratio of new to old probabilities is off by more than GSPO's whole
clip range before any weight has changed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.utils import tensordict_utils as tu
from verl.utils.metric.utils import Metric
from verl.workers.utils.padding import response_from_nested, response_to_nested

from verl_ext.trainer.engine import AS_IN_UPDATE

LOG_PROB_GAP = "log_prob_gap_max"
"""The metric of the largest gap between a token's log-prob when sampled and when recomputed, before the update."""
FRESH = "fresh_mask"
"""The batch field that is 0 for the tokens of stale rows. Only the others show whether the sampler agrees."""
_ROW, _FIRST_UPDATE = "row_number", "in_first_update"


@dataclass(frozen=True)
class Correction:
    """The `rollout_is` and `rollout_is_threshold` of veRL's `algorithm.rollout_correction`."""

    level: str
    threshold: str | float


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
    _take_current_as_old(model_output, data)
    own = _weigh(data, correction) if correction else {}
    value, metrics = loss(model_output=model_output, data=data, dp_group=dp_group)
    return value, metrics | own | {LOG_PROB_GAP: Metric("max", log_prob_gap(data["old_log_probs"], data))}


def recompute(worker: Any, data: TensorDict) -> None:
    """Replace the `old_log_probs` of a batch that veRL's `TrainingWorker` is about to train on."""
    engine, limits = worker.engine, worker.engine_config
    old = list(data["old_log_probs"].unbind())
    data[_ROW], data[_FIRST_UPDATE] = torch.arange(len(data)), torch.zeros(len(data), dtype=torch.bool)
    size, seed = len(data) // tu.get(data, "num_mini_batch"), tu.get(data, "seed") + engine.get_data_parallel_rank()
    mini_batches = tu.make_iterator(data, size, 1, seed, tu.get(data, "dataloader_kwargs"))
    if tu.get(data, "epochs") == 1:  # The first update's own log-probs are its old ones, and are not needed again.
        data[_FIRST_UPDATE][next(mini_batches)[_ROW]] = True

    def record(model_output: dict[str, Any], data: TensorDict, dp_group: Any = None) -> Any:
        masks = data["response_mask"]
        found = response_from_nested(model_output["log_probs"], masks)
        for row, values, mask in zip(data[_ROW].tolist(), found.unbind(), masks.unbind(), strict=True):
            if mask.any():  # A rank with too few micro-batches repeats a row, with an empty mask.
                old[row] = values.to(old[row])
        return torch.zeros(()), {}

    if remaining := list(mini_batches):
        with engine.eval_mode():
            for mini_batch in remaining:
                tu.assign_non_tensor(
                    mini_batch,
                    **{AS_IN_UPDATE: True},
                    use_remove_padding=worker.model_config.use_remove_padding,
                    use_dynamic_bsz=limits.use_dynamic_bsz,
                    max_token_len_per_gpu=limits.max_token_len_per_gpu,
                    micro_batch_size_per_gpu=limits.micro_batch_size_per_gpu,
                    use_fused_kernels=limits.use_fused_kernels,
                )
                engine.infer_batch(mini_batch, record)
        offsets = data["old_log_probs"].offsets()
        data["old_log_probs"] = torch.nested.nested_tensor_from_jagged(torch.cat(old), offsets)


def with_recomputed(
    loss: Callable[..., Any], model_output: dict[str, Any], data: TensorDict, dp_group: Any = None
) -> Any:
    """Return veRL's policy loss for a micro-batch that `recompute` has prepared."""
    if data[_FIRST_UPDATE].all():
        _take_current_as_old(model_output, data)
    return loss(model_output=model_output, data=data, dp_group=dp_group)


def log_prob_gap(recomputed: Any, data: TensorDict) -> float:
    gaps = (recomputed.values() - data["rollout_log_probs"].values()).abs() * data["response_mask"].values()
    return float((gaps * data[FRESH].values() if FRESH in data else gaps).max())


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


def _take_current_as_old(model_output: dict[str, Any], data: TensorDict) -> None:
    data["old_log_probs"] = response_from_nested(model_output["log_probs"].detach(), data["response_mask"])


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
