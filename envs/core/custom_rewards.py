"""Load users' own reward functions (`env.custom_rewards`), and add their values to any task's reward."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from envs.core.blocking import CallThread
from envs.core.case import Case
from envs.core.chat import BadReward, Chat
from envs.core.env import CustomReward, Env
from envs.core.episode import Episode
from envs.core.errors import UserError
from envs.core.loading import load

_RewardFunction = Callable[[Case, Chat], Any]
_THREAD = CallThread()
_PATIENCE = 0.1
"""The share of an episode's deadline for which one call may keep the others waiting."""


def check(env: Env[Any]) -> None:
    for name, reward in env.config.custom_rewards.items():
        _reward_function(name, reward.model_dump_json())
        if name in env.config.model_dump().get("rewards", ()):
            raise UserError(f"env.custom_rewards.{name} has the name of env.rewards.{name}. Give it another.")
        if reward.role is not None and reward.role not in env.roles:
            raise UserError(f"env.custom_rewards.{name}.role: this task's roles are {', '.join(env.roles)}.")


async def apply_rewards(rewards: Mapping[str, CustomReward], case: Case, episode: Episode, deadline: float) -> None:
    """Add the rewards to each chat in which the policy has replied."""
    replied = [chat for chat in episode.chats if chat.kind == "policy" and chat.has_replied]
    for name, reward in rewards.items():
        score = _reward_function(name, reward.model_dump_json())
        for chat in replied:
            if reward.role in (None, chat.role):
                if name in chat.rewards:
                    raise BadReward(f"env.custom_rewards.{name} has the name of one of the task's own parts")
                # An async function only makes its coroutine in the thread, and runs on the event loop.
                value = await _THREAD.call(partial(score, case, chat), _PATIENCE * deadline)
                value = await value if inspect.isawaitable(value) else value
                value = value.item() if getattr(value, "shape", None) == () else value  # NumPy's and torch's scalars.
                if not isinstance(value, numbers.Real):
                    raise BadReward(f"env.custom_rewards.{name} gave a {type(value).__name__}, and no number")
                chat.reward(**{name: reward.weight * float(value)})


@cache
def _reward_function(name: str, settings: str) -> _RewardFunction:
    """Return the reward function, built once per process. `settings` is JSON so that it can be a cache key."""
    # Build it on the thread that calls it: a database connection, for one, serves only the thread that opened it.
    reward = CustomReward.model_validate_json(settings)
    made: _RewardFunction = _THREAD.wait_for(partial(_build, f"env.custom_rewards.{name}", reward))
    return made


def _build(key: str, reward: CustomReward) -> _RewardFunction:
    found: Any = load(reward.function, key)
    if not callable(found):
        raise UserError(f"{key}: {reward.function} is no function or class.")
    try:
        score, options = (found(**reward.options), {}) if isinstance(found, type) else (found, reward.options)
        inspect.signature(score).bind("case", "chat", **options)
    except Exception as error:
        raise UserError(
            f"{key}: {reward.function} must take a case and a chat, and its options: {type(error).__name__}: {error}"
        ) from error
    return lambda case, chat: score(case, chat, **options)
