"""Choose which of a task's scripted strategies a run plays."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from envs.core import Case, Env, Strategy
from envs.core.errors import UserError
from envs.core.two_player import PlayerStrategy, TwoPlayerEnv
from verl_ext.rollout.runner import EpisodeRunner


@contextmanager
def users_errors(what: str) -> Iterator[None]:
    """Report an error in a task's own code by its place, with no traceback."""
    try:
        yield
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{place.filename}, line {place.lineno}"
        raise UserError(f"{what} raised {error!r}, in {where}.") from error


def all_strategies(env: Env[Any], train: Sequence[Case]) -> list[Strategy]:
    with users_errors(f"{type(env).__name__}.strategies"):
        return env.strategies(train)


def baseline_strategies(runner: EpisodeRunner, train: Sequence[Case]) -> list[Strategy]:
    """Return the baselines. In a two-player task they are the evaluated role's, and need no training cases."""
    if isinstance(runner.env, TwoPlayerEnv):
        lead = runner.env.lead(runner.policy_roles)
        found = all_strategies(runner.env, train)
        return [each for each in found if isinstance(each, PlayerStrategy) and each.role == lead and each.is_baseline]
    return [each for each in all_strategies(runner.env, train) if each.is_baseline] if train else []
