"""Decide which rows are compared with which, and which get no advantage. veRL runs the estimators."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from rewards.groups import all_equal
from verl_ext.planning.rules import GROUP_ESTIMATORS

_BATCH_ESTIMATORS = ("reinforce_plus_plus", "brpo")
"""These estimators take their baseline from all the rows that they are given."""
NO_BASELINE = "apo"
"""This estimator uses the raw reward as the advantage, so it accepts any rows, however few."""


@dataclass(frozen=True)
class Row:
    """A row is one trajectory of the batch, reduced to what credit assignment needs."""

    role: str
    game: str
    """The kind of self-play game that the trajectory comes from. It is empty in other tasks."""
    group: Hashable
    """The key of the comparison group, which the rollouts of one case, role and situation share."""
    reward: float
    """The reward that the task gave, without a KL term."""
    is_padding: bool = False


Estimate = Callable[[str, list[int]], Sequence[float]]
"""A function that gives some rows advantages by a named estimator, and returns their rewards with any KL term."""


class RunningBaselines:
    """Keep a moving mean of the rewards of each role and kind of game. It starts at 0, a fair game's value."""

    def __init__(self, decay: float, values: Mapping[str, float]) -> None:
        self._decay, self.values = decay, dict(values)

    def advantages(self, rows: Sequence[Row], rewards: Sequence[float]) -> list[float]:
        """Return each reward minus the mean of earlier steps, which is independent of it, then update the means."""
        keys = [f"{row.role}/{row.game}" for row in rows]
        found = [reward - self.values.get(key, 0.0) for key, reward in zip(keys, rewards, strict=True)]
        for key in dict.fromkeys(keys):
            mean = fmean(reward for own, reward in zip(keys, rewards, strict=True) if own == key)
            self.values[key] = self._decay * self.values.get(key, 0.0) + (1 - self._decay) * mean
        return found


def assign_credit(
    rows: Sequence[Row], estimator: str, estimate: Estimate, running: RunningBaselines
) -> dict[int, float]:
    """Estimate every row's advantage, and return by row the advantages that must replace the estimator's.

    Each role and kind of game is estimated apart, since some estimators whiten across all that they are given.
    Rows whose rewards are all equal get 0: an estimator would scale their rounding or their KL term up to a full
    advantage. A row with nothing to be compared with gets its running baseline if it is a game's, and otherwise 0.
    """
    real = [number for number, row in enumerate(rows) if not row.is_padding]
    compared = _grouped(real, lambda number: _compared_within(rows[number], estimator))
    lone = {own[0] for own in compared if len(own) == 1 and estimator in (*GROUP_ESTIMATORS, *_BATCH_ESTIMATORS)}
    flat = [own for own in compared if len(own) > 1 and all_equal(rows[number].reward for number in own)]
    parts = _grouped([number for number in real if number not in lone], lambda n: (rows[n].role, rows[n].game))
    calls = [(estimator, part) for part in parts]
    if unestimated := [number for number, row in enumerate(rows) if row.is_padding or number in lone]:
        # They still need the other fields that veRL writes, and it refuses a batch without a single token.
        calls.insert(0, (NO_BASELINE, unestimated if lone else [*unestimated, real[0]]))
    penalised: dict[int, float] = {}
    for name, part in calls:
        penalised.update(zip(part, estimate(name, part), strict=True))

    replaced = dict.fromkeys([*sorted(lone), *(number for own in flat for number in own)], 0.0)
    games = [number for number in real if rows[number].game]
    running_advantages = running.advantages([rows[number] for number in games], [penalised[number] for number in games])
    return replaced | {number: each for number, each in zip(games, running_advantages, strict=True) if number in lone}


def _compared_within(row: Row, estimator: str) -> Hashable | None:
    """Return what this row shares with those that give its baseline, or None if no baseline is known."""
    if estimator in GROUP_ESTIMATORS:
        return row.role, row.game, row.group
    return (row.role, row.game) if estimator in (*_BATCH_ESTIMATORS, "gae") else None


def _grouped(numbers: Sequence[int], key: Callable[[int], Hashable | None]) -> list[list[int]]:
    groups = defaultdict(list)
    for number in numbers:
        groups[key(number)].append(number)
    return [own for name, own in groups.items() if name is not None]
