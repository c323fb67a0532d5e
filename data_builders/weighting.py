"""Build an epoch of a run with several tasks, in which each task's share of the rows follows its weight."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def weighted_counts(sizes: Mapping[str, int], weights: Mapping[str, float]) -> dict[str, int]:
    """Return each task's number of rows in the shortest epoch that follows the weights and leaves no row out."""
    unit = max(size / weights[task] for task, size in sizes.items())
    return {task: math.ceil(round(unit * weights[task], 6)) for task in sizes}


def weighted(rows: Mapping[str, Sequence[Item]], weights: Mapping[str, float]) -> list[Item]:
    epoch: list[Item] = []
    for task, count in weighted_counts({task: len(own) for task, own in rows.items()}, weights).items():
        rounds, rest = divmod(count, len(rows[task]))
        epoch += [*rows[task]] * rounds + random.Random(0).sample(rows[task], rest)
    return epoch
