"""Parse and write replies of the form `<thinking>...</thinking><answer>...</answer>`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from envs.core import Reply
from envs.core.reasoning import standard_form, thinking_as_think
from envs.core.tags import answer_of
from rewards.answers import only
from rewards.names import name_key

_WORD = re.compile(r"[^\W_]+\+*")


@dataclass(frozen=True)
class Parsed:
    thinking: str | None
    """The reasoning, or None if its tags are missing. The same holds for `answer`."""
    answer: str | None
    choice: str | None
    """The option chosen, or None unless the reply has one answer that is exactly one of the options."""


def write(choice: str, thinking: str = "") -> str:
    return f"<thinking>{thinking}</thinking><answer>{choice}</answer>"


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _option_named(answer: str, options: Sequence[str]) -> str | None:
    """Return the option that an answer spells. Case and punctuation count only where the options need them."""
    for key in (str, lambda text: text.casefold().strip(" `\"'."), name_key):
        if named := [option for option in options if key(answer) in (key(option), key(f"image {option}"))]:
            return only(named)
    return None


def parse(raw: str, options: Sequence[str]) -> Parsed:
    """Split a reply into thinking, answer and choice. A reasoning model's own reasoning counts as `<thinking>`."""
    raw = standard_form(thinking_as_think(raw, anywhere=True))
    before, closed, _ = raw.rpartition("</think>")
    _, opened, thinking = before.partition("<think>")
    answer = answer_of(Reply(raw))
    return Parsed(thinking if opened and closed else None, answer, _option_named(answer, options) if answer else None)
