"""Render the players' prompts, and parse and write the replies of the injector and the assessor."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from envs.core import Message, Reply
from envs.core.env import Prompts
from envs.core.reader import announced, answer_texts
from envs.core.tags import tagged
from envs.selfplay.case import Edit, normalise, numbered
from rewards.answers import denies, only

_NUMBERED = re.compile(r"^[ *]{0,8}(?:sentence ?)?(\d{1,6})\**(?::|[.)](?!\S))", re.IGNORECASE | re.MULTILINE)
# The word is a verdict if it opens the answer, stands alone, has a label, is said of the note, or is in capitals.
_VERDICTS = (
    re.compile(r"\A\W{0,8}(incorrect|correct(?! (?!because)\w))\b", re.IGNORECASE),
    re.compile(r"(?:\bverdict(?: is)?|\bnote is|\\boxed\{(?:\\text\{)?)\W{0,8}((?:in)?correct)\b", re.IGNORECASE),
    re.compile(r"^\W{0,8}((?:in)?correct)\W{0,8}$", re.IGNORECASE | re.MULTILINE),
    re.compile(r"\b((?:IN)?CORRECT)\b"),
)
# The other verdict, as an alternative or by itself. In "Correct treatment: ..." it is none.
_HEDGE = re.compile(
    r"^(?i:\W{0,4}(?:or|and)\W{1,4}(?:in)?correct\b)|(?:\b(?:IN)?CORRECT|^(?i:\W{0,4}(?:in)?correct))\b(?!\**:| \w)"
)
_PLACE = re.compile(
    r"(?:^\W{0,8}?|(?<!correct )(?<!corrected )\bsentence(?:[ _](?:id|number))?\W{0,4}?|[:\n] ?(?=\d{1,6}: ))"
    r"(-?\d{1,6})\b",
    re.IGNORECASE,
)
_CORRECTION = re.compile(r"(?:^|[\n.])\W{0,4}correct(?:ion|ed sentence| sentence|ed)?\**:\**", re.IGNORECASE)
_BRIEFED = ("injector", "assessor", "referee")
_VARIABLES = {role: set[str]() for role in _BRIEFED} | {"request": {"note", "wants_error"}}


class TaskPrompts:
    """The prompts of the injector, the assessor and the referee, which RL and the SFT files share."""

    def __init__(self, replacements: Path | None = None) -> None:
        self._templates = Prompts(Path(__file__).parent / "prompts", _VARIABLES, replacements)
        self.briefing = {role: self._templates.render(role) for role in _BRIEFED}

    def to_injector(self, sentences: Sequence[str], wants_error: bool) -> list[Message]:
        request = self._templates.render("request", note=numbered(sentences), wants_error=wants_error)
        return [Message("system", self.briefing["injector"]), Message("user", request)]

    def to_assessor(self, sentences: Sequence[str]) -> list[Message]:
        """Return the assessor's prompt, which depends on the note alone."""
        return [Message("system", self.briefing["assessor"]), Message("user", numbered(sentences))]


def _finished_answer(reply: Reply) -> str | None:
    """Return the reply's answer. One that is followed by text which was cut off may have been a draft."""
    return None if reply.cut and not reply.raw.rstrip().endswith("</answer>") else only(answer_texts(reply))


def read_edits(reply: Reply, sentences: Sequence[str]) -> list[Edit] | str:
    """Return the edits in the injector's answer, or the reason why there are none."""
    answer = _finished_answer(reply)
    if not reply.raw.strip() or answer == "":
        return "empty_generated"
    _, *pieces = _NUMBERED.split(answer or "")
    if not pieces:
        return "malformed"
    edits = [Edit(sentence=int(n), text=_unwrapped(text)) for n, text in zip(pieces[::2], pieces[1::2], strict=True)]
    if any(edit.sentence >= len(sentences) for edit in edits):
        return "no_such_sentence"
    if len({edit.sentence for edit in edits}) < len(edits):
        return "malformed"
    return edits if all(edit.text for edit in edits) else "empty_generated"


def _unwrapped(text: str) -> str:
    """Strip quotes around the whole text, the `**` of an emphasis that began before its number, and later prose."""
    text = normalise(text.strip().partition("\n\n")[0]).removeprefix("**").removesuffix("**").strip()
    return text[1:-1].strip() if text[:1] == text[-1:] == '"' and text.count('"') == 2 else text


def write_edit(edit: Edit, thought: str = "") -> str:
    return tagged(thought, f"{edit.sentence}: {edit.text}")


@dataclass(frozen=True)
class Verdict:
    has_error: bool
    sentence: int | None = None
    correction: str = ""


def verdict_word(has_error: bool) -> str:
    return "INCORRECT" if has_error else "CORRECT"


def read_verdict(reply: Reply) -> Verdict | None:
    """Return the assessor's verdict, or None if the answer gives none, or both."""
    answer = _finished_answer(reply) or ""
    if not _VERDICTS[0].match(answer):
        answer = " ".join(announced(answer)) or answer
    found = next(filter(None, (each.search(answer) for each in _VERDICTS)), None)
    if not found or denies(answer[: found.start(1)]):
        return None
    word, rest = found[1].upper(), answer[found.end() :]
    if any(("INCORRECT" in other.upper()) != (word == "INCORRECT") for other in _HEDGE.findall(rest)):
        return None
    if word == "CORRECT":
        return Verdict(False)
    place = _PLACE.search(rest)
    rest = rest[place.end() :] if place else rest
    label = _CORRECTION.search(rest)
    correction = rest[label.end() :] if label else rest.lstrip(" :.,)|\n") if place else ""
    sentence = int(place[1]) if place and not place[1].startswith("-") else None
    return Verdict(True, sentence, _unwrapped(correction))


def write_verdict(verdict: Verdict, thought: str = "") -> str:
    place = "" if verdict.sentence is None else f"\n{verdict.sentence}: {verdict.correction}".rstrip(": ")
    return tagged(thought, verdict_word(verdict.has_error) + place)
