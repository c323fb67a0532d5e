"""Hold a frozen model's reply to a JSON schema, after any reasoning and within its limit on tokens."""

import asyncio
import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from envs.core.chat import Reply, Schema
from envs.core.episode import derive_seed
from envs.core.tags import standard_form, thinking_as_think
from verl_ext.rollout.sampling import Completion, Generate, ImageInputs, Sampling, finished
from verl_ext.runs.events import warn

if TYPE_CHECKING:
    from verl_ext.models.renderer import Renderer

_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
"""Options of llguidance, which both back ends use. They leave a model no white space to fill its reply with."""
_OPENING_TOKENS = 12
"""A model that reasons has written its opening mark within so many tokens."""
_ANSWER_TOKENS = 192
"""Reasoning must leave so many tokens for the JSON, or half of the reply's if that is less."""
_CHARACTERS_PER_TOKEN = (2, 1 / 2, 1 / 8, 0)
"""A string's bounds in successive tries. The first fits English, the next Chinese, and the third any bytes."""
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
_MARK = re.compile(r"[<\[◁]")


def strict(schema: Any, without: tuple[str, ...] = ()) -> Any:
    """Return a schema whose objects have all their properties and no others, and that lacks the keywords `without`."""
    if isinstance(schema, list):
        return [strict(each, without) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {keyword: value for keyword, value in schema.items() if keyword not in without}
    for keyword in kept.keys() & {"items", "prefixItems", "anyOf", "oneOf"}:
        kept[keyword] = strict(kept[keyword], without)
    for keyword in kept.keys() & {"properties", "$defs", "definitions"}:
        kept[keyword] = {name: strict(each, without) for name, each in kept[keyword].items()}
    if "properties" in kept:
        kept |= {"required": list(kept["properties"]), "additionalProperties": False}
    return kept


def without_marks(written: str) -> str:
    """Return equal JSON, in whose strings nothing can be taken for a mark of reasoning."""
    if Reply(written).text == written.strip():
        return written
    return _STRING.sub(lambda string: _MARK.sub(lambda mark: f"\\u{ord(mark[0]):04x}", string[0]), written)


@dataclass(frozen=True)
class StructuredRequest:
    """One request for a reply in a schema. The back end constrains the JSON, and this class all that surrounds it."""

    generate: Generate
    renderer: "Renderer"
    role: str
    prompt: list[int]
    sampling: Sampling
    vision: ImageInputs | None

    async def complete(self, schema: Schema) -> Completion:
        """Return the reply's tokens. They have no log-probs, as a constrained reply is never trained on."""
        prefill = self.renderer.prefill
        if prefill and not _has_closed(prefill):
            ids = await self._reason_and_answer(prefill, [], schema)
        else:
            # Only a free start shows whether the model reasons. Sent together, the two requests share their prompt.
            direct = asyncio.ensure_future(self._answer([], schema))
            try:
                start = await self._sample([], min(_OPENING_TOKENS, self._reasoning_tokens))
                if _marked(self.renderer.decode(start)).lstrip().startswith("<think>"):
                    direct.cancel()
                    ids = await self._reason_and_answer("", start, schema)
                else:
                    ids = await direct
            finally:
                direct.cancel()
        return Completion(ids, [0.0] * len(ids))

    @property
    def _reasoning_tokens(self) -> int:
        return self.sampling.max_tokens - min(_ANSWER_TOKENS, self.sampling.max_tokens // 2)

    async def _reason_and_answer(self, opening: str, ids: list[int], schema: Schema) -> list[int]:
        def text(count: int) -> str:
            return opening + self.renderer.decode(ids[:count])

        stops = self.sampling.stop_token_ids
        if len(ids) < self._reasoning_tokens and not _has_closed(text(len(ids))) and not (ids and ids[-1] in stops):
            ids = ids + await self._sample(ids, self._reasoning_tokens - len(ids))
        end = bisect_left(range(len(ids) + 1), True, key=lambda count: _has_closed(text(count)))
        if end <= len(ids):  # The token that ends the closing mark may go on, as `>{` does.
            last = self.renderer.decode(ids[end - 1 : end])
            size = bisect_left(range(len(last)), True, key=lambda size: _has_closed(text(end - 1) + last[:size]))
            ids = ids[:end] if size == len(last) else ids[: end - 1] + self._encode(last[:size])
        elif ids[-1] in stops:
            ids = ids[:-1] + self._encode("\n</think>")
        else:
            _say_reasoning_was_cut(self.role)
            ids = ids + self._encode("\n</think>")
        return await self._answer(ids + self._encode("\n\n"), schema)

    async def _answer(self, before: list[int], schema: Schema) -> list[int]:
        """Return `before` and then the JSON. A reply that the limit cuts is sampled again with shorter strings."""
        room = max(1, self.sampling.max_tokens - len(before))
        for bounded in dict.fromkeys(_bounded(schema, room)):
            *ids, last = await self._sample(before, room, bounded)
            if last in self.sampling.stop_token_ids:
                written = self.renderer.decode(ids)
                ids = ids if (safe := without_marks(written)) == written else self._encode(safe)
                break
        return [*before, *ids, last]

    async def _sample(self, before: list[int], tokens: int, schema: str | None = None) -> list[int]:
        seed = derive_seed(self.sampling.seed, len(before))
        sampling = replace(self.sampling, max_tokens=tokens, seed=seed, json_schema=schema)
        vision = self.vision and replace(self.vision, unexpanded=[*self.vision.unexpanded, *before])
        return (await finished(self.generate, [*self.prompt, *before], sampling, vision)).token_ids

    def _encode(self, text: str) -> list[int]:
        return list(self.renderer.tokenizer.encode(text, add_special_tokens=False))


def _bounded(schema: Schema, tokens: int) -> Iterator[str]:
    """Yield the schema as llguidance takes it, with ever lower bounds on the properties that have a `maxLength`."""
    for characters in _CHARACTERS_PER_TOKEN:
        bounded = strict(dict(schema)) | _SPACING
        for field in bounded.get("properties", {}).values():
            if isinstance(field, dict) and "maxLength" in field and not field.keys() & {"pattern", "format", "enum"}:
                field["maxLength"] = max(field.get("minLength", 0), min(field["maxLength"], int(characters * tokens)))
        yield json.dumps(bounded)


def _marked(raw: str) -> str:
    return standard_form(thinking_as_think(raw))


def _has_closed(reasoning: str) -> bool:
    return "</think>" in _marked(reasoning)


@cache
def _say_reasoning_was_cut(role: str) -> None:
    warn(f"The {role} was still reasoning near its limit, and was made to answer. Raise roles.{role}.max_tokens.")
