"""Compare the rewards of a group of rollouts."""

import math
from collections.abc import Iterable


def all_equal(rewards: Iterable[float]) -> bool:
    """Return whether the rewards differ only by rounding, as the same parts do when added in another order."""
    values = list(rewards)
    return math.isclose(min(values), max(values), rel_tol=5e-7, abs_tol=1e-12)
