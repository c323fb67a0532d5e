"""The scripted policies of the SQL task: its oracle, baselines, tricks and rewordings."""

from collections.abc import Callable, Sequence

from envs.core import SILENCE, Strategy
from envs.core.abstaining import ABSTAIN
from envs.sql.case import SqlCase
from envs.sql.database import Database
from envs.sql.replies import Move


def strategies(
    train: Sequence[SqlCase], database: Callable[[SqlCase], Database], max_queries: int, can_abstain: bool
) -> list[Strategy]:
    return [
        Strategy("oracle", "oracle", lambda cue: str(Move(cue.case.ground_truth, abstains=not cue.case.ground_truth))),
        Strategy("always_abstain", "blind", lambda cue: ABSTAIN),
        SILENCE,
    ]
