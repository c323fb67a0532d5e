"""A contest's own figures for each step, and its warnings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from envs.core.record import Record
from envs.core.two_player import TwoPlayerEnv
from verl_ext.runs.run_folder import read_lines

_QUIET_ROUNDS = 20
"""Before the same warning is given again."""


class Rounds:
    def __init__(self, contest: TwoPlayerEnv[Any], log: Path) -> None:
        """A resumed run takes its earlier rounds from the log."""
        self._contest = contest
        self._lines = [line for line in read_lines(log) if "loss" in line] if log.exists() else []
        self._warned_at: dict[str, int] = {}

    def ended(self, records: Sequence[Record], loss: float | None) -> tuple[dict[str, Any], list[str]]:
        """The fields for the round's line, and the warnings that are due."""
        self._lines.append({"loss": loss, **self._contest.round_figures(records)})
        now, troubles = len(self._lines), self._contest.training_warnings(self._lines)
        due = [name for name in troubles if now >= self._warned_at.get(name, -_QUIET_ROUNDS) + _QUIET_ROUNDS]
        self._warned_at |= dict.fromkeys(due, now)
        return self._lines[-1], [troubles[name] for name in due]


def as_numbers(fields: Mapping[str, Any]) -> dict[str, float]:
    """Trackers take no null and no mapping."""
    flat: dict[str, float] = {}
    for name, value in fields.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}/{key}": item for key, item in value.items()}
        elif value is not None:
            flat[name] = value
    return flat
