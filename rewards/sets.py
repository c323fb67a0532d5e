"""How far two sets agree."""

from collections.abc import Hashable, Set


def set_f1(said: Set[Hashable], truth: Set[Hashable]) -> float:
    return 2 * len(said & truth) / (len(said) + len(truth)) if said and truth else 0.0


def jaccard(first: Set[Hashable], second: Set[Hashable]) -> float:
    """Two empty sets are the same."""
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared) if first or second else 1.0
