"""Means over episodes, with 95% intervals."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from envs.core.record import Record

_RESAMPLES = 2000


def figures(record: Record) -> dict[str, float]:
    """A scored episode's reward and metrics."""
    return {"reward": record.reward or 0.0, **record.episode.metrics}


def means(records: Sequence[Record]) -> dict[str, float]:
    """Each metric over the scored episodes that have it, each reward part over all of them, and how episodes ended."""
    scored = [record for record in records if record.status == "scored"]
    values: dict[str, list[float]] = defaultdict(list)
    parts: dict[str, float] = defaultdict(float)
    for record in scored:
        for name, value in figures(record).items():
            values[name].append(value)
        for name, value in record.reward_parts.items():
            parts[f"reward/{name}"] += value / len(scored)
    stops = Counter(f"stop/{record.stop}" for record in records)
    return {
        **{name: float(np.mean(column)) for name, column in values.items()},
        **parts,
        **{name: count / len(records) for name, count in stops.items()},
        "episodes": len(records),
        "failed": sum(record.status == "failed" for record in records),
    }


def interval(values: Sequence[float], patients: Sequence[str]) -> dict[str, float]:
    """The mean, with a percentile bootstrap that draws whole patients, since one patient's episodes are alike."""
    _, owner = np.unique(patients, return_inverse=True)
    sums, counts = np.bincount(owner, values), np.bincount(owner)
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    low, high = np.percentile([sums[drawn].sum() / counts[drawn].sum() for drawn in draws], [2.5, 97.5])
    return {"mean": float(np.mean(values)), "low": float(low), "high": float(high)}


def summarize(records: Sequence[Record]) -> dict[str, Any]:
    """The content of summary.json."""
    groups = sorted({record.case.group for record in records if record.case.group is not None})
    by_group = {group: _summary([record for record in records if record.case.group == group]) for group in groups}
    return _summary(records) | {"groups": by_group}


def _summary(records: Sequence[Record]) -> dict[str, Any]:
    columns: dict[str, tuple[list[float], list[str]]] = defaultdict(lambda: ([], []))
    for record in records:
        if record.status == "scored":
            for name, value in figures(record).items():
                columns[name][0].append(value)
                columns[name][1].append(record.case.patient)
    return {
        "episodes": len(records),
        "failed": sum(record.status == "failed" for record in records),
        "metrics": {name: interval(*column) for name, column in columns.items()},
    }
