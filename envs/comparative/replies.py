"""Parse and write replies of the form `<thinking>...</thinking><answer>...</answer>`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from envs.core import Reply
from envs.core.reasoning import standard_form, thinking_as_think
from envs.core.tags import answer_of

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


def _bare(text: str) -> str:
    """Normalise case, spaces and outer punctuation. Plus and minus signs stay, since they tell ER- from ER."""
    return " ".join(text.casefold().replace("_", " ").split()).strip(" *`\"'().")


def parse(raw: str, options: Sequence[str]) -> Parsed:
    """Split a reply into thinking, answer and choice. A reasoning model's own reasoning counts as `<thinking>`."""
    raw = standard_form(thinking_as_think(raw, anywhere=True))
    before, closed, _ = raw.rpartition("</think>")
    _, opened, thinking = before.partition("<think>")
    answer = answer_of(Reply(raw))
    said = _bare(answer or "")
    named = [option for option in options if said in (_bare(option), f"image {_bare(option)}")]
    return Parsed(thinking if opened and closed else None, answer, named[0] if said and named else None)
