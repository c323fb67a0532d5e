"""A scripted speaker replies by rule, and needs no model."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from envs.core.chat import Message, Reply
from envs.core.tools import Tool

Script = Callable[[Sequence[Message]], str | Awaitable[str]]


@dataclass(frozen=True)
class ScriptedSpeaker:
    script: Script

    async def reply(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Reply:
        said = self.script(messages)
        return Reply(await said if inspect.isawaitable(said) else said)
