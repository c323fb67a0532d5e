"""Call each custom reward once, for `medrl check`, on an episode of a real case that no model plays."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

from envs.core import Case, Env, Episode, custom_rewards
from envs.core.blocking import within
from envs.core.chat import RoleKind, Speaker
from envs.core.env import CustomReward
from envs.core.episode import Scorer
from envs.core.errors import UserError
from envs.core.mix import tasks_of
from envs.core.scripted import ScriptedSpeaker
from verl_ext.planning.plan import Plan
from verl_ext.settings.sections import roles

_REPLY = "I do not know."


class _JudgeAsked(Exception):
    """A reward has come as far as its judge, which the check does not start."""


def try_custom_rewards(plan: Plan, scorers: Mapping[str, Scorer]) -> None:
    """Raise a `UserError` if a reward fails on the first case of a task. One that could not be called is a warning."""
    for key, case in plan.first_cases.items():
        task = tasks_of(plan.env)[key]
        rewards = plan.env.config.custom_rewards | task.config.custom_rewards
        if own := {name: each for name, each in rewards.items() if each.role in (None, *task.roles)}:
            asyncio.run(_try(plan, task, case, own, _episode(plan, task, case, scorers)))


def _episode(plan: Plan, task: Env[Any], case: Case, scorers: Mapping[str, Scorer]) -> Episode:
    """Return an episode in which a role follows its script, and the policy and the other models give a fixed reply."""
    kinds = {name: role.kind for name, role in roles(plan.config).items()}
    policy = [name for name, kind in kinds.items() if kind == "policy"]

    def speaker_for(role: str, _: int) -> tuple[RoleKind, Speaker]:
        scripted = role in task.scripted_roles and role not in policy
        return kinds[role], ScriptedSpeaker(task.script(role, case) if scripted else lambda _: _REPLY)

    return Episode(
        case.id, speaker_for, seed=0, training=plan.trains, roles=kinds, policy_roles=policy, scorers=scorers
    )


async def _no_judge(*_: Any, **__: Any) -> NoReturn:
    raise _JudgeAsked


async def _try(plan: Plan, task: Env[Any], case: Case, rewards: Mapping[str, CustomReward], episode: Episode) -> None:
    deadline = plan.env.config.deadline
    try:
        await within(deadline, task.play(case, episode))
    except Exception as error:  # A user's task may need more than a fixed reply from its frozen models.
        plan.warnings.append(f"No custom reward was tried, since case {case.id} needs a model's replies: {error!r}")
        return
    for name, reward in rewards.items():
        if not (chats := custom_rewards.rewarded_chats(reward, episode)):
            plan.warnings.append(f"env.custom_rewards.{name} was not tried: case {case.id} gave it no chat to reward.")
            continue
        try:
            with suppress(_JudgeAsked):
                await within(deadline, custom_rewards.score(name, reward, case, chats[0], _no_judge, deadline))
        except Exception as error:
            raise UserError(
                f'env.custom_rewards.{name} fails on case {case.id}, where the policy says "{_REPLY}": '
                f"{type(error).__name__}: {error}"
            ) from error
        chats[0].reward(**{name: 0})  # A later reward may read this one's part.
