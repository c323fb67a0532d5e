"""Who takes a role's chats. These need no model; `speaker_for` and `api` have those that do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from envs.core import Case, Cue, Env, Episode
from envs.core.chat import RoleKind, Speaker
from envs.core.scripted import ScriptedSpeaker


@dataclass(frozen=True)
class ChatContext:
    """One chat that needs a speaker."""

    case: Case
    role: str
    episode: Episode
    position: int
    seed: int


class Player(ABC):
    kind: RoleKind
    capacity = 1
    """How many requests it can usefully be asked at once."""

    @abstractmethod
    def speaker(self, context: ChatContext) -> Speaker: ...

    async def disconnect(self) -> None:  # noqa: B027
        """Let go of what belongs to the running event loop."""


class ScriptedPlayer(Player):
    kind: RoleKind = "scripted"

    def __init__(self, env: Env[Any]) -> None:
        self._env = env

    def speaker(self, context: ChatContext) -> Speaker:
        return ScriptedSpeaker(self._env.script(context.role, context.case))


class StrategyPlayer(Player):
    def __init__(self, reply: Callable[[Cue], str], kind: RoleKind = "policy") -> None:
        self._reply, self.kind = reply, kind

    def speaker(self, context: ChatContext) -> Speaker:
        return ScriptedSpeaker(lambda messages: self._reply(Cue(context.case, context.role, messages, context.episode)))
