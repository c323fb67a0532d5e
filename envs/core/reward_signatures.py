"""Call a user's reward function with the arguments that it asks for: MedRL's, veRL's or CURV's."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from envs.core.case import Case
from envs.core.chat import Chat

Call = Callable[[Case, Chat, Mapping[str, Any]], Any]
"""A call takes the case, the chat to reward, and further keyword arguments."""
SIGNATURES = (
    "a case and a chat, or veRL's (data_source, solution_str, ground_truth, extra_info), "
    "or CURV's (prompt, response, ground_truth)"
)
_VERLS = ("data_source", "solution_str", "ground_truth", "extra_info")
_CURVS = ("prompt", "response", "ground_truth")


def adapted(function: Callable[..., Any], keywords: Mapping[str, Any]) -> Call:
    """Return a call of the function, chosen by its parameters' names. Raise a TypeError if it cannot take them."""
    signature = inspect.signature(function)
    names = tuple(name for name in signature.parameters if name not in keywords)
    if "solution_str" in names:
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        wanted = [name for name in _VERLS if takes_any or name in names]
    elif names[: len(_CURVS)] == _CURVS:
        wanted = list(_CURVS)
    else:
        signature.bind("case", "chat", **keywords)
        return lambda case, chat, more: function(case, chat, **more)
    signature.bind(**dict.fromkeys(wanted), **keywords)
    return lambda case, chat, more: function(**_arguments(case, chat, wanted), **more)


def _arguments(case: Case, chat: Chat, wanted: list[str]) -> dict[str, Any]:
    first = next(place for place, each in enumerate(chat.messages) if each.role == "assistant" and not each.given)
    reply = chat.messages[-1].content
    known = case.row_fields() | {"prompt": chat.messages[first - 1].content, "response": reply, "solution_str": reply}
    return {name: known[name] for name in wanted}
