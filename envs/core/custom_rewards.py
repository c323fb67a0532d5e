"""Load users' own reward functions (`env.custom_rewards`), and add their values to any task's reward."""

import inspect
import math
import numbers
from collections.abc import Awaitable, Callable, Mapping
from functools import cache, partial
from typing import Any

from envs.core.case import Case
from envs.core.chat import BadReward, Chat, require_finite
from envs.core.env import CustomReward, Env
from envs.core.episode import Episode
from envs.core.errors import UserError
from envs.core.user_code import CallThread, load

_THREAD = CallThread()
_PATIENCE = 0.1
"""The share of an episode's deadline for which one call may keep the others waiting."""
_Call = Callable[[Case, Chat, Mapping[str, Any]], Any]
"""A function of the case, the chat to reward, and further keyword arguments."""
_SIGNATURES = (
    "a case and a chat, or veRL's (data_source, solution_str, ground_truth, extra_info), "
    "or CURV's (prompt, response, ground_truth)"
)
_VERLS = ("data_source", "solution_str", "ground_truth", "extra_info")
_CURVS = ("prompt", "response", "ground_truth")


def check(env: Env[Any]) -> None:
    for name, reward in env.config.custom_rewards.items():
        _reward_function(name, reward.model_dump_json())
        if name in env.config.model_dump().get("rewards", ()):
            raise UserError(f"env.custom_rewards.{name} has the name of env.rewards.{name}. Give it another.")
        if reward.role is not None and reward.role not in env.roles:
            raise UserError(f"env.custom_rewards.{name}.role: this task's roles are {', '.join(env.roles)}.")


def rewarded_chats(reward: CustomReward, episode: Episode) -> list[Chat]:
    replied = (chat for chat in episode.chats if chat.kind == "policy" and chat.has_replied)
    return [chat for chat in replied if reward.role in (None, chat.role)]


async def apply_rewards(rewards: Mapping[str, CustomReward], case: Case, episode: Episode, deadline: float) -> None:
    """Add the rewards to each chat in which the policy has replied."""
    case = episode.played_case or case
    for name, reward in rewards.items():
        for chat in rewarded_chats(reward, episode):
            if name in chat.rewards:
                raise BadReward(f"env.custom_rewards.{name} has the name of one of the task's own parts")
            value, metrics = await score(name, reward, case, chat, partial(_ask, episode, reward.judge), deadline)
            chat.reward(**{name: reward.weight * value})
            episode.measure(**metrics)


async def _ask(episode: Episode, role: Any, text: str, system: str | None = None, schema: Any = None) -> str:
    return (await episode.chat(role, system=system).ask(text, schema=schema)).text


async def score(
    name: str, reward: CustomReward, case: Case, chat: Chat, judge: Callable[..., Awaitable[str]], deadline: float
) -> tuple[float, dict[str, float]]:
    """Return a reward's value before weighting, and the other numbers of a dict that it returns, as metrics."""
    call = _reward_function(name, reward.model_dump_json())
    # An async function only makes its coroutine in the thread, and runs on the event loop.
    result = await _THREAD.call(
        partial(call, case, chat, {"judge": judge} if reward.judge else {}), _PATIENCE * deadline
    )
    result = await result if inspect.isawaitable(result) else result
    given = result if isinstance(result, Mapping) and "score" in result else {"score": result}
    # NumPy's and torch's scalars.
    values = {key: each.item() if getattr(each, "shape", None) == () else each for key, each in given.items()}
    if not isinstance(value := values.pop("score"), numbers.Real):
        raise BadReward(f"env.custom_rewards.{name} gave a {type(value).__name__}, and no number or dict with a score")
    others = {f"{name}_{key}": float(each) for key, each in values.items() if isinstance(each, numbers.Real)}
    metrics = {key: each for key, each in others.items() if math.isfinite(each)}
    return require_finite(case.id, "reward part", {name: float(value)})[name], metrics


@cache
def _reward_function(name: str, settings: str) -> _Call:
    """Return the reward function, built once per process. `settings` is JSON so that it can be a cache key."""
    # Build it on the thread that calls it: a database connection, for one, serves only the thread that opened it.
    reward = CustomReward.model_validate_json(settings)
    made: _Call = _THREAD.wait_for(partial(_build, f"env.custom_rewards.{name}", reward))
    return made


def _build(key: str, reward: CustomReward) -> _Call:
    found: Any = load(reward.function, key)
    if not callable(found):
        raise UserError(f"{key}: {reward.function} is no function or class.")
    try:
        function, options = (found(**reward.options), {}) if isinstance(found, type) else (found, reward.options)
        call = _adapted(function, options | ({"judge": None} if reward.judge else {}))
    except BaseException as error:
        raise UserError(
            f"{key}: {reward.function} must take {_SIGNATURES}, and its options: {type(error).__name__}: {error}"
        ) from error
    if reward.judge and not any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
        raise UserError(f"{key}: {reward.function} has a judge, so it must be `async`, and `await judge(text)`.")
    return lambda case, chat, more: call(case, chat, options | dict(more))


def _adapted(function: Callable[..., Any], keywords: Mapping[str, Any]) -> _Call:
    """Return a call of the function, chosen by its parameters' names. Raise a TypeError if it cannot take them."""
    signature = inspect.signature(function)
    names = tuple(name for name in signature.parameters if name not in keywords)
    if "solution_str" in names:
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        wanted = [name for name in _VERLS if takes_any or name in names]
    elif names[: len(_CURVS)] == _CURVS:
        wanted = list(_CURVS)
    else:
        signature.bind("case", "chat", **keywords)
        return lambda case, chat, more: function(case, chat, **more)
    signature.bind(**dict.fromkeys(wanted), **keywords)
    return lambda case, chat, more: function(**_arguments(case, chat, wanted), **more)


def _arguments(case: Case, chat: Chat, wanted: list[str]) -> dict[str, Any]:
    first = next(place for place, each in enumerate(chat.messages) if each.role == "assistant" and not each.given)
    reply = chat.messages[-1].content
    known = case.row_fields() | {"prompt": chat.messages[first - 1].content, "response": reply, "solution_str": reply}
    return {name: known[name] for name in wanted}
