"""Comparing the rewards of a group of rollouts."""

import math
from collections.abc import Iterable


def all_equal(rewards: Iterable[float]) -> bool:
    """Return whether they differ by no more than rounding, as the same parts do when added in another order."""
    values = list(rewards)
    return math.isclose(min(values), max(values), rel_tol=5e-7, abs_tol=1e-12)
