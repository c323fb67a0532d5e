"""Play roles through an OpenAI-compatible API."""

import asyncio
import base64
import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import parse_qsl

import openai
from pydantic import BaseModel, ValidationError

from envs.core import Message, Reply, RoleFailed
from envs.core.chat import RoleKind, Speaker
from envs.core.reasoning import with_thought
from envs.core.tools import Tool, ToolCall
from verl_ext.rollout.async_cache import AsyncCache
from verl_ext.rollout.players import ChatContext, Player
from verl_ext.settings.sections import Endpoint

_TRIES_WHEN_EMPTY = 3
_IMAGE_TYPES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}
_FOR_REASONING = "{max_tokens:null,temperature:null,top_p:null,max_completion_tokens:4096}"
_RATE_WINDOW_SECONDS = 65
"""Rate limits are mostly by the minute, and the client's own retries end after a quarter of that."""
# Shorter ones are placeholders for local servers, and hiding them would garble replies.
_SHORTEST_SECRET = 8


class _Part(BaseModel):
    text: str = ""


class _ReplyMessage(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None

    @property
    def raw(self) -> str:
        """Return the reply as a local model would have written it, with its reasoning in front."""
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        text = text or self.refusal or ""
        if thought := (self.reasoning_content or self.reasoning or "").strip():
            return with_thought(thought, text)
        # The server's chat template may have opened the reasoning itself.
        return f"<think>{text}" if "</think>" in text and "<think>" not in text.partition("</think>")[0] else text

    @property
    def calls(self) -> str:
        """Return the tool calls in the form in which a local model writes them."""
        calls = (json.dumps(call.get("function", call), ensure_ascii=False) for call in self.tool_calls or ())
        return "".join("<tool_call>{}</tool_call>".format(call.replace("<", r"\u003c")) for call in calls)

    @property
    def parsed_calls(self) -> tuple[ToolCall, ...]:
        found = []
        for number, call in enumerate(self.tool_calls or ()):
            function = call["function"] if isinstance(call.get("function"), dict) else {}
            arguments = given if isinstance(given := function.get("arguments") or "", str) else json.dumps(given)
            found.append(
                ToolCall(str(function.get("name") or ""), arguments, str(call.get("id") or f"call{number:05}"))
            )
        return tuple(found)


class _Choice(BaseModel):
    message: _ReplyMessage = _ReplyMessage()
    finish_reason: str | None = None


class _Response(BaseModel):
    choices: list[_Choice]


class Api:
    """This client calls one endpoint. A request keeps its slot until it is retried, so a busy server is asked less."""

    def __init__(self, name: str, endpoint: Endpoint) -> None:
        self.name, self.endpoint, self._key = name, endpoint, endpoint.key()
        self._connection: tuple[openai.AsyncOpenAI, asyncio.Semaphore] | None = None

    async def complete(self, body: Mapping[str, Any]) -> _Choice | None:
        """Request a chat completion, and return its first choice, or None if it has none."""
        client, slots = self._connection = self._connection or self._connect()
        try:
            async with slots:
                answer = await self._post(client, body)
        except openai.APIError as error:
            raise self._failure(error) from None
        try:
            return next(iter(_Response.model_validate_json(answer).choices), None)
        except ValidationError:
            shown = self.without_key(answer.decode(errors="replace"))[:200]
            raise RoleFailed("api_error", f"{self.name} sent no chat completion, but: {shown}") from None

    async def _post(self, client: openai.AsyncOpenAI, body: Mapping[str, Any]) -> bytes:
        began = time.monotonic()
        while True:
            sent = time.monotonic()
            try:
                # `chat.completions.create` would take longer to check the request's types than to send it.
                return await client.post("/chat/completions", body=body, cast_to=bytes)
            except openai.RateLimitError as error:
                give_up = "retry-after" in error.response.headers or error.code == "insufficient_quota"
                if give_up or not self.endpoint.retries or sent - began >= _RATE_WINDOW_SECONDS:
                    raise
                await asyncio.sleep(_RATE_WINDOW_SECONDS / 8)

    def without_key(self, text: str) -> str:
        return text.replace(self._key, "<hidden>") if self._key and len(self._key) >= _SHORTEST_SECRET else text

    async def disconnect(self) -> None:
        if self._connection is not None:
            (client, _), self._connection = self._connection, None
            await client.close()

    def _connect(self) -> tuple[openai.AsyncOpenAI, asyncio.Semaphore]:
        address, _, query = str(self.endpoint.url).partition("?")
        client = openai.AsyncOpenAI(
            base_url=address,
            # The only query that an address may have is Azure's, which takes the key in a header of its own.
            default_query=dict(parse_qsl(query)),
            default_headers={"api-key": self._key} if query and self._key else None,
            api_key=self._key or "none",
            timeout=self.endpoint.timeout,
            max_retries=self.endpoint.retries,
            # Medical text goes to the address that the user gave, and to no other.
            http_client=openai.DefaultAioHttpClient(follow_redirects=False),
        )
        return client, asyncio.Semaphore(self.endpoint.concurrency)

    def _failure(self, error: openai.APIError) -> RoleFailed:
        tries = f"in {self.endpoint.retries + 1} tries"
        root: BaseException = error
        while root.__cause__ is not None and not isinstance(root, OSError):
            root = root.__cause__
        # The aiohttp transport reports a refused connection as a time-out too.
        unreachable = isinstance(root, OSError) and not isinstance(root, TimeoutError)
        if isinstance(error, openai.APITimeoutError) and not unreachable:
            return RoleFailed("api_timeout", f"{self.name} did not answer within {self.endpoint.timeout:g} s, {tries}")
        if not isinstance(error, openai.APIStatusError):
            cause = self.without_key(str(root))
            return RoleFailed("api_error", f"{self.name} could not be reached, {tries}: {cause}")
        if error.code in ("content_filter", "content_policy_violation"):
            return RoleFailed("filtered", f"{self.name} filtered the prompt")
        detail = self.without_key(" ".join(error.response.text.split()))[:300]
        hint = ""
        if error.status_code in (401, 403):
            hint = f" The key is read from {self.endpoint.key_variable or 'the variable that api_key_env names'}."
        elif error.status_code == 400 and error.param in ("max_tokens", "temperature", "top_p"):
            hint = f" For a reasoning model, set its params={_FOR_REASONING}."
        elif wait := error.response.headers.get("retry-after"):
            hint = f" It asks for a wait (Retry-After: {wait[:40]}). Waits of up to 120 s are obeyed, {tries}."
        return RoleFailed("api_error", f"{self.name} answered with status {error.status_code}: {detail}{hint}")


class ApiPlayer(Player):
    def __init__(
        self, kind: RoleKind, api: Api, sampling: Mapping[str, Any], reuse_greedy: bool, reuse_all: bool = False
    ) -> None:
        self.kind, self.capacity, self._api = kind, api.endpoint.concurrency, api
        settings = {"model": api.endpoint.model, **sampling, **api.endpoint.params}
        self._settings = {name: value for name, value in settings.items() if value is not None}
        reuse = reuse_all or (reuse_greedy and self._settings.get("temperature") == 0)
        self._cache = AsyncCache[Reply]() if reuse else None

    def speaker(self, context: ChatContext) -> Speaker:
        return _ApiSpeaker(self)

    async def disconnect(self) -> None:
        await self._api.disconnect()

    async def ask(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Reply:
        body = self._settings | {"messages": list(map(_as_sent, messages))}
        if tools:
            body["tools"] = [tool.schema for tool in tools]
        if self._cache is None:
            return await self._ask(body, bool(tools))
        return await self._cache(
            hashlib.blake2b(json.dumps(body).encode()).digest(), lambda: self._ask(body, bool(tools))
        )

    async def _ask(self, body: Mapping[str, Any], offered: bool) -> Reply:
        """Get a reply. An empty one is a bad answer from the policy, but from another role it fails the episode."""
        for _ in range(_TRIES_WHEN_EMPTY):
            choice = await self._api.complete(body)
            if choice is None:
                continue
            if choice.finish_reason == "content_filter":
                raise RoleFailed("filtered", f"{self._api.name} filtered the reply")
            if choice.finish_reason == "error":
                raise RoleFailed("api_error", f"{self._api.name} broke off its reply with an error")
            reply = Reply(self._api.without_key(choice.message.raw), cut=choice.finish_reason == "length")
            if offered and choice.message.tool_calls and not reply.cut:
                hidden = (
                    replace(each, arguments=self._api.without_key(each.arguments))
                    for each in choice.message.parsed_calls
                )
                return replace(reply, calls=tuple(hidden))
            if reply.text:
                return reply
            if calls := self._api.without_key(choice.message.calls):
                if self.kind == "policy":
                    return Reply(reply.raw + calls, reply.cut)
                raise RoleFailed("empty_reply", f"{self._api.name} called a tool, and said nothing: {calls[:200]}")
            if reply.cut:
                break
        if choice is not None and self.kind == "policy":
            return reply
        why = "reached max_tokens before it answered" if choice and reply.cut else "sent only empty replies"
        raise RoleFailed("empty_reply", f"{self._api.name} {why}")


@dataclass(frozen=True)
class _ApiSpeaker:
    player: ApiPlayer

    async def reply(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Reply:
        return await self.player.ask(messages, tools)


def _as_sent(message: Message) -> dict[str, Any]:
    # Some servers refuse an empty message, and half a surrogate pair cannot be encoded.
    text = message.content.encode(errors="replace").decode() or " "
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.calls[0].id, "content": text}
    if message.calls:
        return {
            "role": message.role,
            "content": text.strip() or None,
            "tool_calls": list(map(_call_as_sent, message.calls)),
        }
    if not message.images:
        return {"role": message.role, "content": text}
    images = [{"type": "image_url", "image_url": {"url": _data_url(image)}} for image in message.images]
    return {"role": message.role, "content": [*images, {"type": "text", "text": text}]}


def _call_as_sent(call: ToolCall) -> dict[str, Any]:
    """Return a call for the chat's history. Servers refuse a request in which one has no name or no JSON object."""
    try:
        arguments = call.arguments if isinstance(json.loads(call.arguments), dict) else "{}"
    except (ValueError, RecursionError):
        arguments = "{}"
    return {"id": call.id, "type": "function", "function": {"name": call.name or "unknown", "arguments": arguments}}


def _data_url(image: bytes) -> str:
    kind = next((kind for start, kind in _IMAGE_TYPES.items() if image.startswith(start)), None)
    if kind is None:
        raise ValueError(f"an API takes images as {', '.join(_IMAGE_TYPES.values())}, and this is none of them")
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
