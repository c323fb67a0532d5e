"""Measure the overlap of two sets."""

from collections.abc import Hashable, Set


def set_f1(said: Set[Hashable], truth: Set[Hashable]) -> float:
    return 2 * len(said & truth) / (len(said) + len(truth)) if said and truth else 0.0


def jaccard(first: Set[Hashable], second: Set[Hashable]) -> float:
    """Return the Jaccard index, which is 1 for two empty sets."""
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared) if first or second else 1.0
