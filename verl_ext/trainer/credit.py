"""Credit assignment: which rows are compared with which, and which get no advantage. The estimators are veRL's."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from rewards.groups import all_equal
from verl_ext.planning.rules import GROUP_ESTIMATORS

_BATCH_ESTIMATORS = ("reinforce_plus_plus", "brpo")
"""Those whose baseline is all else that they are given."""
NO_BASELINE = "apo"
"""An estimator that takes any rows, however few."""


@dataclass(frozen=True)
class Row:
    """One trajectory."""

    role: str
    game: str
    """Its kind of game in self-play, and otherwise empty."""
    group: Hashable
    """The same for the rollouts of one case, role and situation."""
    reward: float
    """The task's own, without a KL term."""
    is_padding: bool = False


Estimate = Callable[[str, list[int]], Sequence[float]]
"""Runs an estimator on some rows, which gives them advantages, and returns their rewards with any KL term."""


class RunningBaselines:
    """A moving mean of the rewards of each role and kind of game. It starts at 0, a fair game's value."""

    def __init__(self, decay: float, values: Mapping[str, float]) -> None:
        self._decay, self.values = decay, dict(values)

    def advantages(self, rows: Sequence[Row], rewards: Sequence[float]) -> list[float]:
        """Return each reward less the mean of earlier steps, which does not depend on the reward that it judges."""
        cells = [f"{row.role}/{row.game}" for row in rows]
        found = [reward - self.values.get(cell, 0.0) for cell, reward in zip(cells, rewards, strict=True)]
        for cell in dict.fromkeys(cells):
            mean = fmean(reward for own, reward in zip(cells, rewards, strict=True) if own == cell)
            self.values[cell] = self._decay * self.values.get(cell, 0.0) + (1 - self._decay) * mean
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
    if aside := [number for number, row in enumerate(rows) if row.is_padding or number in lone]:
        # They still need the other fields that veRL writes, and it refuses a batch without a single token.
        calls.insert(0, (NO_BASELINE, aside if lone else [*aside, real[0]]))
    penalised: dict[int, float] = {}
    for name, part in calls:
        penalised.update(zip(part, estimate(name, part), strict=True))

    replaced = dict.fromkeys([*sorted(lone), *(number for own in flat for number in own)], 0.0)
    games = [number for number in real if rows[number].game]
    against_earlier = running.advantages([rows[number] for number in games], [penalised[number] for number in games])
    return replaced | {number: each for number, each in zip(games, against_earlier, strict=True) if number in lone}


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
