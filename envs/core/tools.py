"""Offer plain Python functions to a model as tools, and run its calls."""

import asyncio
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from envs.core.blocking import Escaped, on_own_thread
from envs.core.errors import RoleFailed, Void, complaints

_ERROR_CHARACTERS = 300


@dataclass(frozen=True)
class ToolCall:
    name: str
    """The name is empty if the model began a call that could not be parsed."""
    arguments: str
    """The arguments as the model wrote them, which should be a JSON object."""
    id: str = ""


@dataclass(frozen=True, eq=False)
class Tool:
    name: str
    schema: dict[str, Any]
    """The tool's description in OpenAI's form, which chat templates take too."""
    adapter: TypeAdapter[Any]
    """Validating a mapping of arguments with this calls the function."""


@lru_cache(maxsize=256)
def tool_of(function: Callable[..., Any]) -> Tool:
    """Describe a function by its name, docstring and annotations."""
    if not (inspect.isfunction(function) or inspect.ismethod(function)) or not function.__name__.isidentifier():
        raise TypeError("a tool must be a function with a name")
    parameters = inspect.signature(function).parameters.values()
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    if not (description := inspect.getdoc(function)):
        raise TypeError(f"{function.__name__} needs a docstring, which tells the model what it does")
    if odd := [each.name for each in parameters if each.annotation is each.empty or each.kind not in by_name]:
        raise TypeError(f"{function.__name__}'s parameter {odd[0]} needs a type annotation, and must be passed by name")
    adapter: TypeAdapter[Any] = TypeAdapter(function)  # type: ignore[arg-type]
    arguments = {"required": [], **adapter.json_schema()}
    for each in arguments["properties"].values():
        each.setdefault("description", each.pop("title", ""))  # Some chat templates need one.
    described = {"name": function.__name__, "description": description, "parameters": arguments}
    return Tool(function.__name__, {"type": "function", "function": described}, adapter)


@dataclass(frozen=True)
class Toolbox:
    """A toolbox holds a role's tools and the limits on their use."""

    tools: tuple[Tool, ...] = ()
    max_calls: int = 8
    """At most this many calls are run for each user message."""
    timeout: float = 10
    max_characters: int = 256
    truncate_side: Literal["left", "middle", "right"] = "middle"

    def __post_init__(self) -> None:
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise ValueError("two tools have the same name")

    async def run_all(self, calls: Sequence[ToolCall], used: int) -> list[tuple[str, bool]]:
        """Return each call's text for the model, and whether it is an error. `used` calls came before these."""

        async def run(number: int, call: ToolCall) -> tuple[str, bool]:
            try:
                if number >= self.max_calls:
                    raise _Refused("no tool calls are left, so answer without them")
                return self._shortened(await self._result(call)), False
            except (RoleFailed, Void):  # A tool raises these where the fault is not the model's.
                raise
            except (KeyboardInterrupt, GeneratorExit):  # These may be Python's own, and fail the episode otherwise.
                raise
            except BaseException as error:
                if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                    raise  # It is the episode that was cancelled.
                return f"Error: {_in_words(error)[:_ERROR_CHARACTERS]}", True

        return [await run(number, call) for number, call in enumerate(calls, used)]

    async def _result(self, call: ToolCall) -> str:
        tools = {tool.name: tool for tool in self.tools}
        if call.name not in tools:
            cause = f"there is no tool {call.name[:50]}" if call.name else "the call is not well formed"
            raise _Refused(f"{cause}. The tools are: {', '.join(tools)}")
        if not isinstance(arguments := json.loads(call.arguments or "{}"), dict):
            raise _Refused("the arguments must be a JSON object")
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                # An async function only makes its coroutine in the thread, and runs on the event loop.
                result = await on_own_thread(partial(tools[call.name].adapter.validate_python, arguments))
                result = await result if inspect.isawaitable(result) else result
        except TimeoutError:
            if deadline.expired():
                raise _Refused(f"{call.name} did not finish within {self.timeout:g} s") from None
            raise
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)

    def _shortened(self, text: str) -> str:
        if len(text) <= (size := self.max_characters):
            return text
        head = {"left": 0, "middle": size // 2, "right": size}[self.truncate_side]
        return f"{text[:head]}[...]{text[len(text) - size + head :]}"


class _Refused(Exception):
    """A call was not run, or not to its end."""


def _in_words(error: BaseException) -> str:
    if isinstance(error, ValidationError):
        return "; ".join(complaints(error))
    return str(error) if isinstance(error, _Refused | Escaped) else f"{type(error).__name__}: {error}"
