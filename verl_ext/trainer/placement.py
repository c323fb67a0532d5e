"""Decide which rank trains on which trajectory, and in which of a step's updates."""

from collections import defaultdict
from collections.abc import Sequence


def place(cases: Sequence[int], lengths: Sequence[int], ranks: int, updates: int) -> list[int | None]:
    """Return row numbers in the order in which veRL cuts a batch: by rank, then by update. None is a padding row.

    Which rows share an update does not depend on the number of ranks. A case's rows stay on one rank, where they
    can share their prompt, unless that would leave a rank with far more than its share.
    """
    by_case: dict[int, list[int]] = defaultdict(list)
    for row, case in enumerate(cases):
        by_case[case].append(row)
    groups = list(by_case.values())
    cells: list[list[list[int]]] = [[[] for _ in range(updates)] for _ in range(ranks)]
    for update in range(updates):
        mine = groups[update * len(groups) // updates : (update + 1) * len(groups) // updates]
        share = -(-sum(map(len, mine)) // ranks)
        parts = [group[start : start + share] for group in mine for start in range(0, len(group), share)]
        loads = [0] * ranks
        for load, part in sorted(((sum(lengths[row] for row in part), part) for part in parts), reverse=True):
            lightest = loads.index(min(loads))
            cells[lightest][update] += part
            loads[lightest] += load
    size = max(len(cell) for rank in cells for cell in rank)
    return [row for rank in cells for cell in rank for row in [*cell, *[None] * (size - len(cell))]]
