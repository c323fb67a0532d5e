"""Advantages that compare like with like. The estimators are veRL's."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import transfer_queue as tq
from tensordict import TensorDict
from transfer_queue import KVBatchMeta

from verl_ext.settings.rules import GROUP_ESTIMATORS


def assign_credit(batch: KVBatchMeta, estimator: str, estimate: Callable[[KVBatchMeta], KVBatchMeta]) -> KVBatchMeta:
    """Estimate role by role, since some estimators whiten across all that they are given."""
    by_role: dict[str, list[str]] = {}
    for key, tag in zip(batch.keys, batch.tags, strict=True):
        by_role.setdefault(tag["role"], []).append(key)
    for keys in by_role.values():
        written = estimate(batch.select_keys(keys))
    if estimator in GROUP_ESTIMATORS:
        _zero_lone_trajectories(batch)
    return KVBatchMeta(batch.keys, batch.tags, batch.partition_id, written.fields, batch.extra_info)


def _zero_lone_trajectories(batch: KVBatchMeta) -> None:
    """A group of one has nothing to be compared with, and veRL would take its raw reward as its advantage."""
    groups: list[Any] = [None if tag.get("is_padding") else (tag["case"], tag["peers"]) for tag in batch.tags]
    sizes = Counter(groups)
    lone = [row for row, group in enumerate(groups) if group and sizes[group] == 1]
    if lone:
        rows = [torch.zeros(batch.tags[row]["response_len"]) for row in lone]
        zeros = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        fields = TensorDict({"advantages": zeros, "returns": zeros}, batch_size=len(lone))
        tq.kv_batch_put([batch.keys[row] for row in lone], batch.partition_id, fields)
