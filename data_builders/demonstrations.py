"""Make SFT dialogues for any task, by letting its oracle strategy play each case."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

from data_builders.dataset import Turn
from envs.core import Case, Chat, Cue, Env, Episode, ImageCase, Strategy
from envs.core.chat import RoleKind, Speaker
from envs.core.episode import derive_seed
from envs.core.errors import UserError, Void
from envs.core.scripted import ScriptedSpeaker


class _CannotDemonstrate(Exception):
    """The oracle's episode cannot be stored as an SFT dialogue. The message says why."""


class _NoScorers(dict[str, Any]):
    """These scorers end a demonstration when the episode first asks for one, since the dialogue is over by then."""

    def __missing__(self, name: str) -> Any:
        raise _ScoringReached


class _ScoringReached(Exception):
    """The episode has asked for a scorer, so its dialogue is complete."""


def demonstrations(env: Env[Any], cases: Sequence[Case], notes: list[str]) -> Iterator[list[list[Turn]]]:
    """Yield each case's dialogues. Why a case has none is added to `notes`."""
    oracle = next((each for each in env.strategies(cases) if each.kind == "oracle"), None)
    reasons = set() if oracle else {"the task has no strategy of kind oracle"}
    with asyncio.Runner() as runner:
        for case in cases:
            try:
                dialogues = runner.run(_play(env, case, oracle)) if oracle else []
            except _CannotDemonstrate as error:
                dialogues = []
                reasons.add(str(error))
            except Exception as error:
                raise UserError(f"The oracle failed on case {case.id}: {type(error).__name__}: {error}") from error
            yield dialogues
    notes += [f"There are no SFT dialogues where {reason}." for reason in sorted(reasons)]


async def _play(env: Env[Any], case: Case, oracle: Strategy) -> list[list[Turn]]:
    roles = env.required_roles()
    policy = next((name for name in roles if name not in env.scripted_roles), None)

    def speaker_for(role: str, _: int) -> tuple[RoleKind, Speaker]:
        if role == policy:
            return "policy", ScriptedSpeaker(lambda messages: oracle.reply(Cue(case, role, messages, episode)))
        if role not in env.scripted_roles:
            raise _CannotDemonstrate(f"the {role} speaks, who has no script")
        return "scripted", ScriptedSpeaker(env.script(role, case))

    episode = Episode(case.id, speaker_for, seed=derive_seed(case.id), training=True, roles=roles)
    episode.policy_roles, episode.scorers = [str(policy)], _NoScorers()
    try:
        await env.play(case, episode)
    except Void:
        return []
    except _ScoringReached:
        pass
    return [_dialogue(chat, case) for chat in episode.chats if chat.kind == "policy"]


def _dialogue(chat: Chat, case: Case) -> list[Turn]:
    if chat.toolbox.tools:
        raise _CannotDemonstrate("the policy is offered tools")
    asked = [message.images for message in chat.messages if message.role == "user"]
    images = case.read_images() if isinstance(case, ImageCase) else ()
    if asked and (asked[0] != images or any(asked[1:])):
        raise _CannotDemonstrate("images other than the case's own are shown, or not in the first message")
    return [Turn.of(each, train=each.role == "assistant" and not each.given) for each in chat.messages]
