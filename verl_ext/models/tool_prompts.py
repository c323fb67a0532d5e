"""Write tools and their results into plain messages, for a model whose chat template has no place for them."""

import json
from collections.abc import Sequence

from envs.core import Message
from envs.core.tools import Tool

_HOW_TO_CALL = (
    'To use a tool, reply with <tool_call>{"name": NAME, "arguments": {PARAMETER: VALUE}}</tool_call> and wait for '
    "its result. These are the tools:"
)


def with_tools_listed(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Return the messages with the tools described in the first. Some templates take no system message."""
    listed = "\n".join([_HOW_TO_CALL, *(json.dumps(tool.schema["function"], ensure_ascii=False) for tool in tools)])
    first, *rest = messages
    return [Message(first.role, f"{listed}\n\n{first.content}", first.images), *rest]


def results_as_text(results: Sequence[Message]) -> str:
    return "\n".join(f"<tool_response>\n{each.content}\n</tool_response>" for each in results)
