"""Advantages that compare like with like. The estimators are veRL's."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
import transfer_queue as tq
from tensordict import TensorDict
from transfer_queue import KVBatchMeta

from verl_ext.settings.rules import GROUP_ESTIMATORS

_BATCH_ESTIMATORS = ("reinforce_plus_plus", "brpo")
"""Those whose baseline is all else that they are given."""

Tag = Mapping[str, Any]


class RunningBaselines:
    """A moving mean of the rewards of each role and kind of game. It starts at 0, a fair game's value."""

    def __init__(self, decay: float, values: Mapping[str, float]) -> None:
        self._decay, self.values = decay, dict(values)

    def advantages(self, tags: Sequence[Tag], rewards: Sequence[float]) -> list[float]:
        """Against earlier steps alone, since a baseline must not depend on the reward that it judges."""
        cells = [f"{tag['role']}/{tag['game']}" for tag in tags]
        found = [reward - self.values.get(cell, 0.0) for cell, reward in zip(cells, rewards, strict=True)]
        for cell in dict.fromkeys(cells):
            mean = fmean(reward for own, reward in zip(cells, rewards, strict=True) if own == cell)
            self.values[cell] = self._decay * self.values.get(cell, 0.0) + (1 - self._decay) * mean
        return found


def assign_credit(
    batch: KVBatchMeta, estimator: str, estimate: Callable[[KVBatchMeta], KVBatchMeta], running: RunningBaselines
) -> KVBatchMeta:
    """Estimate for each role and kind of game apart, since some estimators whiten across all that they are given.

    A trajectory with nothing to be compared with gets its running baseline if it is a game's, and else no advantage.
    """
    tags, lone = batch.tags, _lone_rows(batch.tags, estimator)
    parts: dict[tuple[str, str], list[int]] = defaultdict(list)
    aside: list[int] = []
    for row, tag in enumerate(tags):
        kept_out = tag["game"] and (row in lone or tag.get("is_padding"))
        (aside if kept_out else parts[tag["role"], tag["game"]]).append(row)
    if aside and sum(not tags[row].get("is_padding") for row in aside) < 2:
        # They need the other fields that veRL writes, and it refuses to whiten a single token.
        aside += next(iter(parts.values()), [])[:2]
    for rows in filter(None, [aside, *parts.values()]):
        written = estimate(batch.select_keys([batch.keys[row] for row in rows]))

    own = dict.fromkeys(lone, 0.0)
    for (_, game), rows in parts.items():
        # Whitening a cell of equal rewards would blow its KL term, or its rounding, up to a full advantage.
        if game and estimator in _BATCH_ESTIMATORS and len(set(_sums(batch, rows, "rm_scores"))) == 1:
            own |= dict.fromkeys(rows, 0.0)
    if games := [row for row, tag in enumerate(tags) if tag["game"] and not tag.get("is_padding")]:
        field = "token_level_rewards" if "token_level_rewards" in written.fields else "rm_scores"
        found = running.advantages([tags[row] for row in games], _sums(batch, games, field))
        own |= {row: advantage for row, advantage in zip(games, found, strict=True) if row in lone}
    if own:
        masks = _column(batch, list(own), "response_mask")
        spread = [advantage * mask.float() for advantage, mask in zip(own.values(), masks, strict=True)]
        nested = torch.nested.as_nested_tensor(spread, layout=torch.jagged)
        fields = TensorDict({"advantages": nested, "returns": nested}, batch_size=len(own))
        tq.kv_batch_put([batch.keys[row] for row in own], batch.partition_id, fields)
    return KVBatchMeta(batch.keys, batch.tags, batch.partition_id, written.fields, batch.extra_info)


def pooled(parts: Sequence[tuple[int, Mapping[str, float]]]) -> dict[str, float]:
    """veRL's metrics for each part, with its number of rows, as one set."""
    found = {}
    for name in dict.fromkeys(name for _, metrics in parts for name in metrics):
        sizes, values = zip(*((size, metrics[name]) for size, metrics in parts if name in metrics), strict=True)
        extreme = {"max": max, "min": min}.get(name.rpartition("_")[2])
        found[name] = extreme(values) if extreme else fmean(values, sizes)
    return found


def _lone_rows(tags: Sequence[Tag], estimator: str) -> dict[int, None]:
    """In order. For these veRL would take the raw reward as the advantage, or nothing."""

    def group(tag: Tag) -> tuple[object, object] | None:
        if tag.get("is_padding"):
            return None
        if estimator in GROUP_ESTIMATORS:
            return tag["case"], tag["peers"]
        return (tag["role"], tag["game"]) if estimator in _BATCH_ESTIMATORS and tag["game"] else None

    sizes = Counter(map(group, tags))
    return dict.fromkeys(row for row, tag in enumerate(tags) if group(tag) and sizes[group(tag)] == 1)


def _sums(batch: KVBatchMeta, rows: Sequence[int], field: str) -> list[float]:
    return [float(row.sum()) for row in _column(batch, rows, field)]


def _column(batch: KVBatchMeta, rows: Sequence[int], field: str) -> Sequence[torch.Tensor]:
    column = tq.kv_batch_get([batch.keys[row] for row in rows], batch.partition_id, [field])[field]
    return list(column.unbind())
