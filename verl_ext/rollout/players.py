"""Define players, which write a role's replies. `model_players` and `api` have those that need a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from envs.core import Case, Cue, Env, Episode
from envs.core.chat import NO_TOOLS, RoleKind, Speaker
from envs.core.scripted import ScriptedSpeaker


@dataclass(frozen=True)
class ChatContext:
    """A chat context tells a player which chat it is to make a speaker for."""

    case: Case
    role: str
    episode: Episode
    position: int
    seed: int


class Player(ABC):
    kind: RoleKind
    capacity = 1
    """The player can usefully take this many requests at once."""
    toolbox = NO_TOOLS

    @abstractmethod
    def speaker(self, context: ChatContext) -> Speaker: ...

    async def disconnect(self) -> None:  # noqa: B027
        """Close the connections that belong to the running event loop."""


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
