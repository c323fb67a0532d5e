"""Compute a two-player task's metrics and warnings for each round, which is one training step."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from envs.core.record import Record
from envs.core.two_player import TwoPlayerEnv
from verl_ext.runs.run_folder import read_lines

_QUIET_ROUNDS = 20
"""So many rounds must pass before the same warning is given again."""


class Rounds:
    def __init__(self, env: TwoPlayerEnv[Any], log: Path) -> None:
        """Read the earlier rounds from the metrics log, if the run is resumed."""
        self._env = env
        self._lines = [line for line in read_lines(log) if "loss" in line] if log.exists() else []
        self._warned_at: dict[str, int] = {}

    def ended(self, records: Sequence[Record], loss: float | None) -> tuple[dict[str, Any], list[str]]:
        """Record a round, and return the fields for its line in the metrics log and the warnings that are due."""
        self._lines.append({"loss": loss, **self._env.round_figures(records)})
        now, warnings = len(self._lines), self._env.training_warnings(self._lines)
        due = [name for name in warnings if now >= self._warned_at.get(name, -_QUIET_ROUNDS) + _QUIET_ROUNDS]
        self._warned_at |= dict.fromkeys(due, now)
        return self._lines[-1], [warnings[name] for name in due]


def as_numbers(fields: Mapping[str, Any]) -> dict[str, float]:
    """Flatten nested fields and drop nulls, since trackers accept neither."""
    flat: dict[str, float] = {}
    for name, value in fields.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}/{key}": item for key, item in value.items()}
        elif value is not None:
            flat[name] = value
    return flat
