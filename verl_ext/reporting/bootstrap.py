"""Compute 95% percentile bootstrap intervals. They resample whole patients, since one patient's episodes are alike."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict

import numpy as np

from envs.core import Outcome

Corpus = Callable[[Sequence[Outcome]], Mapping[str, float]]
"""This is the type of an environment's `summarize`, which computes metrics over a whole set of episodes."""


class Estimate(TypedDict):
    """An estimate is a mean with its interval, whose ends are None with few patients or if all score alike."""

    mean: float
    low: float | None
    high: float | None


_RESAMPLES, _AT_ONCE = 2000, 50
_CORPUS_RESAMPLES = 1000
_MIN_PATIENTS = 5


def _estimate(value: float, resampled: Sequence[float], patients: int) -> Estimate:
    low, high = map(float, np.percentile(resampled, [2.5, 97.5]))
    if patients < _MIN_PATIENTS or math.isclose(low, high, abs_tol=1e-12):
        return {"mean": float(value), "low": None, "high": None}
    return {"mean": float(value), "low": low, "high": high}


def interval(values: Sequence[float], patients: Sequence[str]) -> Estimate:
    _, owner = np.unique(patients, return_inverse=True)
    sums, counts = np.bincount(owner, values), np.bincount(owner)
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(sums), size=(_AT_ONCE, len(sums))) for _ in range(_RESAMPLES // _AT_ONCE))
    resampled = [mean for drawn in draws for mean in (sums[drawn].sum(1) / counts[drawn].sum(1)).tolist()]
    return _estimate(float(np.mean(values)), resampled, len(sums))


def corpus_intervals(corpus: Corpus, outcomes: Sequence[Outcome], minus: Sequence[Outcome] = ()) -> dict[str, Estimate]:
    """Return intervals for corpus-level metrics, or with `minus` for their difference on the same patients."""
    sides: list[dict[str, list[Outcome]]] = [defaultdict(list), defaultdict(list)]
    for side, members in zip(sides, (outcomes, minus), strict=True):
        for outcome in members:
            side[outcome.patient].append(outcome)
    patients = sorted(sides[0])

    def measure(drawn: Sequence[str]) -> Mapping[str, float]:
        found = corpus([outcome for patient in drawn for outcome in sides[0][patient]])
        if not minus:
            return found
        other = corpus([outcome for patient in drawn for outcome in sides[1][patient]])
        return {name: value - other[name] for name, value in found.items() if name in other}

    if not patients or not (whole := measure(patients)):
        return {}
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(patients), size=len(patients)).tolist() for _ in range(_CORPUS_RESAMPLES))
    resampled = [measure([patients[index] for index in drawn]) for drawn in draws]
    return {
        name: _estimate(value, [each[name] for each in resampled if name in each], len(patients))
        for name, value in whole.items()
    }
