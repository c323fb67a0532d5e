"""Compute the advantages of a batch in TransferQueue, veRL's store of trajectories, and write them back to it."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import torch
import transfer_queue as tq
from tensordict import TensorDict
from transfer_queue import KVBatchMeta

from verl_ext.trainer.credit import Row, RunningBaselines, assign_credit

AdvantageStep = Callable[[str, KVBatchMeta, dict[str, float]], KVBatchMeta]
"""A function that runs veRL's advantage step with a named estimator: fields go to the queue, metrics to the dict."""


def write_advantages(
    batch: KVBatchMeta, estimator: str, verls_step: AdvantageStep, running: RunningBaselines
) -> tuple[KVBatchMeta, dict[str, float]]:
    """Write each row's advantages to the queue, and return the batch with its new fields and veRL's metrics."""
    rows = [
        Row(tag["role"], tag["game"], (tag["case"], tag["peers"]), float(scores.sum()), tag.get("is_padding", False))
        for tag, scores in zip(batch.tags, _column(batch, range(len(batch)), "rm_scores"), strict=True)
    ]
    metrics: list[tuple[int, dict[str, float]]] = []
    written = batch

    def estimate(name: str, part: list[int]) -> list[float]:
        nonlocal written
        metrics.append((sum(not rows[number].is_padding for number in part), {}))
        written = verls_step(name, batch.select_keys([batch.keys[number] for number in part]), metrics[-1][1])
        if "token_level_rewards" not in written.fields:
            return [rows[number].reward for number in part]
        return [float(rewards.sum()) for rewards in _column(batch, part, "token_level_rewards")]

    if replaced := assign_credit(rows, estimator, estimate, running):
        masks = _column(batch, list(replaced), "response_mask")
        spread = [advantage * mask.float() for advantage, mask in zip(replaced.values(), masks, strict=True)]
        names = ["advantages"] if estimator == "gae" else ["advantages", "returns"]  # A critic learns from the returns.
        values = torch.nested.as_nested_tensor(spread, layout=torch.jagged)
        fields = TensorDict(dict.fromkeys(names, values), len(spread))
        tq.kv_batch_put([batch.keys[number] for number in replaced], batch.partition_id, fields)
    return KVBatchMeta(batch.keys, batch.tags, batch.partition_id, written.fields, batch.extra_info), pooled(metrics)


def pooled(parts: Sequence[tuple[int, Mapping[str, float]]]) -> dict[str, float]:
    """Merge the metrics of a batch's parts, each given with its number of rows, by max, min or weighted mean."""
    found = {}
    for name in dict.fromkeys(name for _, metrics in parts for name in metrics):
        sizes, values = zip(*((size, metrics[name]) for size, metrics in parts if name in metrics), strict=True)
        extreme = {"max": max, "min": min}.get(name.rpartition("_")[2])
        found[name] = extreme(values) if extreme else fmean(values, sizes)
    return found


def _column(batch: KVBatchMeta, rows: Sequence[int], field: str) -> Sequence[torch.Tensor]:
    column = tq.kv_batch_get([batch.keys[row] for row in rows], batch.partition_id, [field])[field]
    return list(column.unbind())
