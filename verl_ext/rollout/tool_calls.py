"""Find the tool calls in a model's reply with veRL's parser for that model's format."""

import logging
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from envs.core.tools import Tool, ToolCall


def parser_class(name: str) -> Any:
    """Return veRL's parser of this name. Importing it takes seconds, so only a run with tools does."""
    from verl.experimental.agent_loop import tool_parser

    # It would log each malformed call, some with the model's text. The model is told instead.
    tool_parser.logger.setLevel(logging.CRITICAL)
    if name not in (known := tool_parser.ToolParser._registry):
        raise ValueError(f"veRL has no tool parser {name}. It has: {', '.join(known)}")
    return known[name]


class CallParser:
    def __init__(self, name: str, tokenizer: Any) -> None:
        self._name, self._tokenizer = name, tokenizer

    @cached_property
    def _parser(self) -> Any:
        return parser_class(self._name)(self._tokenizer)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Return the tokens with which the format ends a call, where that is not the end of the turn."""
        return tuple(each for each in self._parser.stop_token_ids if each not in (None, self._tokenizer.unk_token_id))

    async def __call__(self, raw: str, tools: Sequence[Tool]) -> tuple[ToolCall, ...]:
        """Return the calls of a reply, with its stop token. One that is only drafted in its reasoning is none."""
        text = raw.rpartition("</think>")[2].partition("<think>")[0]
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
