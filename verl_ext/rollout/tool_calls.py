"""Find the tool calls in a model's reply with veRL's parser for that model's format."""

import logging
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

from envs.core import Message, Reply
from envs.core.tools import Tool, ToolCall
from verl_ext.models.renderer import IN_PROMPT_ADVICE, Renderer


@cache
def _parsers() -> dict[str, Any]:
    """Return veRL's parsers by name. Importing them takes seconds, so only a run with tools does."""
    from verl.experimental.agent_loop import tool_parser

    # It would log each malformed call, some with the model's text. The model is told instead.
    tool_parser.logger.setLevel(logging.CRITICAL)
    found: dict[str, Any] = tool_parser.ToolParser._registry
    return found


class CallParser:
    """This wraps one of veRL's parsers, by its name, for one model."""

    def __init__(self, name: str, renderer: Renderer) -> None:
        self._name, self._renderer, self._tokenizer, self._checked = name, renderer, renderer.tokenizer, False

    @cached_property
    def _parser(self) -> Any:
        if self._name not in _parsers():
            raise ValueError(f"veRL has no tool parser {self._name}. It has: {', '.join(_parsers())}")
        return _parsers()[self._name](self._tokenizer)

    async def check_template(self, tools: Sequence[Tool]) -> None:
        """Raise an error unless this parser reads a call as the template writes it, and the template shows results."""
        if self._checked:
            return
        renderer, stop_ids = self._renderer, [*self._renderer.stop_ids, *self.stop_ids]
        # gpt-oss names the tool after the channel, as its parser expects, but its template names it before.
        written = None if self._name == "gpt-oss" else renderer.written_call(tools)
        if written and not await self._reads(written, tools):
            others = [name for name in _parsers() if await CallParser(name, renderer)._reads(written, tools)]
            advice = f"Set the role's tool_format={others[0]}" if others else IN_PROMPT_ADVICE
            raise ValueError(f"its chat template writes calls that veRL's parser {self._name} cannot read. {advice}")
        result = Message("tool", "271828", calls=(ToolCall(tools[0].name, "{}"),))
        if result.content not in renderer.decode(renderer.tool_bridge([result], tools, stop_ids)):
            raise ValueError(f"its chat template leaves tools' results out. {IN_PROMPT_ADVICE}")
        self._checked = True

    async def _reads(self, written: str, tools: Sequence[Tool]) -> bool:
        return [call.name for call in await self(written, tools)] == [tools[0].name]

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Return the tokens with which the format ends a call, where that is not the end of the turn."""
        return tuple(each for each in self._parser.stop_token_ids if each not in (None, self._tokenizer.unk_token_id))

    async def __call__(self, raw: str, tools: Sequence[Tool]) -> tuple[ToolCall, ...]:
        """Return the tool calls in `raw`, which includes the stop token. Calls within reasoning are ignored."""
        text = raw if self._name == "gpt-oss" else Reply(raw).text  # That parser removes its own kind of reasoning.
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        _, found = await self._parser.extract_tool_calls(ids, list(map(_verl_schema, tools)))
        calls = tuple(ToolCall(each.name, each.arguments, each.tool_call_id or "") for each in found)
        # The parsers drop what they cannot read.
        opening = getattr(self._parser, "tool_call_start_token", None)
        return (*calls, ToolCall("", "")) if opening and text.count(opening) > len(calls) else calls


@lru_cache(maxsize=256)
def _verl_schema(tool: Tool) -> Any:
    """Return the schema by which a parser converts the arguments of formats that are not JSON."""
    from verl.tools.schemas import OpenAIFunctionToolSchema

    function = tool.schema["function"]
    types = {name: {"type": _type_of(each)} for name, each in function["parameters"]["properties"].items()}
    parameters = {"type": "object", "properties": types}
    return OpenAIFunctionToolSchema(type="function", function=function | {"parameters": parameters})


def _type_of(schema: dict[str, Any]) -> str:
    return next((each["type"] for each in (schema, *schema.get("anyOf", ())) if "type" in each), "string")
