"""Score a reply from a judge's verdicts on a rubric, by HealthBench's arithmetic."""

from collections.abc import Sequence
from statistics import fmean


def rubric_score(verdicts: Sequence[tuple[float, bool]]) -> float | None:
    """Return the points met over the positive points, from pairs of points and whether the criterion is met.

    Negative points count, so the score may be below 0. It is None if no criterion has positive points.
    """
    possible = sum(points for points, _ in verdicts if points > 0)
    return sum(points for points, met in verdicts if met) / possible if possible else None


def clipped_mean(scores: Sequence[float]) -> float:
    """Return the mean of examples' scores, kept from 0 to 1. The scores themselves are not clipped."""
    return min(1.0, max(0.0, fmean(scores)))
