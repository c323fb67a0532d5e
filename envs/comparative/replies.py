"""Parse and write replies of the form `<thinking>...</thinking><answer>...</answer>`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from envs.comparative.case import LETTERS
from envs.core import Reply, read_choice, read_name
from envs.core.tags import TAG, standard_form, thinking_as_think

_WORD = re.compile(r"[^\W_]+\+*")


@dataclass(frozen=True)
class Parsed:
    thinking: str | None
    """The reasoning, or None if its tags are missing. The same holds for `answer`."""
    answer: str | None
    choice: str | None
    """The option chosen, with tags or without, or None for none or several."""


def write(choice: str, thinking: str = "") -> str:
    return f"<thinking>{thinking}</thinking><answer>{choice}</answer>"


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def parse(reply: Reply, options: Sequence[str]) -> Parsed:
    """Split a reply into thinking, answer and choice. A reasoning model's own reasoning counts as `<thinking>`."""
    reply = Reply(standard_form(thinking_as_think(reply.raw, anywhere=True)), reply.cut)
    before, closed, _ = reply.raw.rpartition("</think>")
    _, opened, thinking = before.partition("<think>")
    pieces = TAG.split(reply.text)
    answer = pieces[2].strip() if pieces[1::2] == ["<answer>", "</answer>"] else None
    compares = tuple(options) == LETTERS[: len(options)]
    choice = read_choice(reply, [f"image {each}" for each in options]) if compares else read_name(reply, options)
    return Parsed(thinking if opened and closed else None, answer, choice)
