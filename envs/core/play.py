"""Play one episode under its deadline, and record how it ended."""

import logging
import traceback
from typing import Any

from envs.core import custom_rewards
from envs.core.case import Case
from envs.core.chat import BadReward, OutOfTokens
from envs.core.env import Env
from envs.core.episode import Episode, Record
from envs.core.errors import RoleFailed, Void
from envs.core.user_code import DeadlinePassed, within

logger = logging.getLogger(__name__)


async def play(env: Env[Any], case: Case, episode: Episode, rollout: int = 0) -> Record:
    """Play an episode and return its record. A failed episode gets no reward at all, and its record says why."""

    def failed(stop: str, cause: str) -> Record:
        return Record(case, rollout, episode, "failed", stop, f"case {case.id}: {cause}")

    async def play_and_reward() -> None:
        await env.play(case, episode)
        if equipped := [chat for chat in episode.chats if chat.kind == "policy" and chat.toolbox.tools]:
            calls, errors = sum(chat.tool_calls for chat in equipped), sum(chat.tool_errors for chat in equipped)
            episode.metrics = {"tool_calls": float(calls), "tool_errors": float(errors)} | episode.metrics
        if env.config.custom_rewards:
            await custom_rewards.apply_rewards(env.config.custom_rewards, case.unmixed(), episode, env.config.deadline)

    try:
        await within(env.config.deadline, play_and_reward())
    except DeadlinePassed:
        return failed("deadline", f"no end within env.deadline={env.config.deadline:g} s")
    except Void as void:
        return Record(case, rollout, episode, "void", str(void))
    except BadReward as error:
        return failed("bad_reward", str(error))
    except RoleFailed as error:
        return failed(error.stop, str(error))
    except OutOfTokens as error:
        return failed("out_of_tokens", str(error))
    except Exception as error:
        logger.error("%s", case.without_ids(f"Case {case.id} failed\n{traceback.format_exc().rstrip()}"))
        return failed("error", f"{type(error).__name__}: {error}")
    return Record(case, rollout, episode, "scored", episode.stop_reason)
