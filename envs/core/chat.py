"""Define chats, their messages and replies, and the errors that they raise."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from pydantic import BaseModel

from envs.core.reasoning import thinking_as_think, without_reasoning
from envs.core.tools import Tool, Toolbox, ToolCall

RoleKind = Literal["policy", "served", "api", "scripted"]
Schema = Mapping[str, Any]
"""A JSON schema."""
NO_TOOLS = Toolbox()


class OutOfTokens(Exception):
    """The chat has no room for another reply. `Chat.ask` raises this, and leaves the chat as it was."""

    def __init__(self, role: str, limit: str) -> None:
        super().__init__(f"the {role}'s chat has no room for another reply; raise {limit}")
        self.role = role


class BadReward(ValueError):
    """A reward part or metric is not a finite number."""


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    images: tuple[bytes, ...] = ()
    """Each image is the content of an image file, such as a PNG or JPEG."""
    given: bool = field(default=False, compare=False, repr=False)
    """This is true of the history that a chat was opened with, which no model generated in this episode."""
    calls: tuple[ToolCall, ...] = field(default=(), repr=False)
    """An assistant's message has the tool calls that were answered, and a tool's has the one that it answers."""
    original: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """An assistant's message as its API sent it, in a chat with tools. It goes back to that API unchanged."""


@dataclass(frozen=True)
class Reply:
    raw: str
    """The full text of the reply, including reasoning and any opening tag that the chat template wrote."""
    cut: bool = False
    """This is true if the token limit truncated the reply."""
    calls: tuple[ToolCall, ...] = field(default=(), repr=False)
    original: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)

    @property
    def text(self) -> str:
        """Return the reply without its reasoning, which is the part that is fit to hand to another role."""
        return without_reasoning(thinking_as_think(without_reasoning(self.raw)))


class Speaker(Protocol):
    """A speaker generates one chat's replies. `messages` is the chat so far, up to a user's or a tool's message."""

    async def reply(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Reply: ...


@runtime_checkable
class StructuredSpeaker(Protocol):
    """A speaker that can also be held to a schema, as a served model and an API can."""

    async def structured_reply(self, messages: Sequence[Message], schema: Schema) -> Reply: ...


def require_finite(case_id: str, what: str, values: dict[str, float]) -> dict[str, float]:
    for name, value in values.items():
        if not math.isfinite(value):
            raise BadReward(f"{what} '{name}' of case {case_id} is {value}")
    return {name: float(value) for name, value in values.items()}


@dataclass
class Chat:
    """A chat is one role's conversation in an episode, with its rewards. Messages are only ever appended."""

    case_id: str
    role: str
    kind: RoleKind
    speaker: Speaker
    situation: str = ""
    """A label that divides rollouts into groups: advantages compare only chats of one case, role and situation."""
    messages: list[Message] = field(default_factory=list)
    rewards: dict[str, float] = field(default_factory=dict)
    cut_replies: int = 0
    game: str = ""
    """The kind of game played. Each role and kind has its own advantage normalisation and running baseline."""
    toolbox: Toolbox = NO_TOOLS
    tool_calls: int = 0
    tool_errors: int = 0

    @property
    def has_replied(self) -> bool:
        return any(message.role == "assistant" and not message.given for message in self.messages)

    async def ask(
        self, text: str, *, images: Sequence[bytes] = (), schema: Schema | type[BaseModel] | None = None
    ) -> Reply:
        """Send a user message and return the role's reply. Both are appended, with any tool calls between them.

        With `schema`, a served or API role without tools replies in that JSON. The policy is never constrained.
        """
        new = [Message("user", text, tuple(images))]
        if self.toolbox.tools:
            reply = await self._reply_with_tools(new)
        elif schema is not None and self.kind != "policy" and isinstance(self.speaker, StructuredSpeaker):
            schema = schema if isinstance(schema, Mapping) else schema.model_json_schema()
            reply = await self.speaker.structured_reply([*self.messages, *new], schema)
        else:
            reply = await self.speaker.reply([*self.messages, *new])
        self.messages += [*new, Message("assistant", reply.raw, original=reply.original)]
        self.cut_replies += reply.cut
        return reply

    async def _reply_with_tools(self, new: list[Message]) -> Reply:
        """Answer the role's calls until it makes none, and return that reply. Calls and results are added to `new`."""
        tools, used = self.toolbox.tools, 0
        reply = await self.speaker.reply([*self.messages, *new], tools)
        while reply.calls and used <= self.toolbox.max_calls:
            results = await self.toolbox.run_all(reply.calls, used)
            used += len(results)
            self.tool_calls += len(results)
            self.tool_errors += sum(is_error for _, is_error in results)
            exchange = [Message("assistant", reply.raw, calls=reply.calls, original=reply.original)]
            exchange += [
                Message("tool", text, calls=(call,)) for call, (text, _) in zip(reply.calls, results, strict=True)
            ]
            try:
                reply = await self.speaker.reply([*self.messages, *new, *exchange], tools)
            except OutOfTokens:  # The role has spent its own room. A failed episode would spare it the low reward.
                return Reply(reply.raw, cut=True)
            new += exchange
        return reply

    def reward(self, **parts: float) -> None:
        """Add each value to this chat's reward part of that name. The chat's reward is the sum of its parts."""
        for name, value in require_finite(self.case_id, "reward part", parts).items():
            self.rewards[name] = self.rewards.get(name, 0.0) + value
