"""Check the roles of a two-player task once its cases are known, and drop those that it will not use."""

from collections.abc import Sequence
from typing import Any, Literal

from envs.core import Case, Env
from envs.core.chat import RoleKind
from envs.core.errors import UserError
from envs.core.mix import cases_of, tasks_of
from envs.core.two_player import Setup, TwoPlayerEnv
from verl_ext.planning.plan import Plan
from verl_ext.planning.tasks import judge_roles
from verl_ext.settings.sections import roles


def review_two_player(plan: Plan, env: Env[Any], trained_on: Sequence[Case], evaluated_on: Sequence[Case]) -> None:
    for key, task in tasks_of(env).items():
        if isinstance(task, TwoPlayerEnv):
            _review(plan, task, cases_of(key, trained_on), cases_of(key, evaluated_on))


def _review(plan: Plan, env: TwoPlayerEnv[Any], trained_on: Sequence[Case], evaluated_on: Sequence[Case]) -> None:
    kinds = {name: role.kind for name, role in roles(plan.config).items() if name in env.roles}
    if env.lead([name for name, kind in kinds.items() if kind == "policy"]) is None:
        raise UserError(f"The policy must play the {' or the '.join(env.player_roles)}.")
    if others := [name for name, kind in kinds.items() if kind == "policy" and name not in env.player_roles]:
        raise UserError(f"The {others[0]} cannot be the policy, which would then judge its own game.")
    played: dict[str, RoleKind | Literal["person"]] = {
        name: "person" if name == plan.person else kind for name, kind in kinds.items()
    }
    review = env.review(Setup(played, plan.stage == "audit", trained_on, evaluated_on))
    if review.problems:
        raise UserError(*review.problems)
    plan.warnings += review.warnings
    chosen = plan.resumes or plan.set_keys & {"trainer.test_freq", "best_by"}
    if plan.trains and not review.can_validate and env is plan.env and not chosen:
        plan.config.trainer.test_freq = -1
        plan.default("trainer.val_before_train", False)
        plan.notes.append("The validation cases cannot pick a checkpoint, so validation is off and the last is kept.")
    for name in set(review.idle_roles) & set(kinds) - judge_roles(plan.env):
        plan.config.roles[name].kind = None
