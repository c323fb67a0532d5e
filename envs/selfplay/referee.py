"""Ask the referee model what kind of edit the injector made. It is never told which kind was asked for."""

import json
import re
from collections.abc import Sequence
from typing import Literal, cast, get_args

from envs.core import Episode, Message, Reply
from envs.core.exhibit import exhibit
from envs.selfplay import known_edits, sample_language
from envs.selfplay.case import NoteCase
from envs.selfplay.notes import Edit, as_text
from envs.selfplay.wording import Wording

Ruling = Literal["CHANGED", "SAME", "INVALID", "UNSURE"]

_WORDS = "|".join(get_args(Ruling))
_REMINDER = f'Reply with one line: "Verdict: " and one of {", ".join(get_args(Ruling))}.'
_MARKUP = re.compile(r"</?answer>|[*_`]")
_LAST_LINE = re.compile(rf"(?:(?:final )?verdict ?: ?)?({_WORDS})\.?", re.IGNORECASE)
_MENTION = re.compile(rf"\bverdict(?: is:?| ?:) ?({_WORDS})\b", re.IGNORECASE)


async def rule(episode: Episode, wording: Wording, note: Sequence[str], edit: Edit) -> Ruling | None:
    """Return the referee's ruling on the edit, or None if two tries bring none."""
    chat = episode.chat("referee", system=wording.briefing["referee"])
    for prompt in (exhibit(note=as_text(note), before=note[edit.sentence], after=edit.text), _REMINDER):
        if ruling := read_ruling(await chat.ask(prompt), edit.text):
            return ruling
    return None


def read_ruling(reply: Reply, edited: str) -> Ruling | None:
    """Return the last line's ruling, or else the one that all mentions agree on. Quotes of the edit do not count."""
    if reply.cut:
        return None
    lines = [" ".join(_MARKUP.sub("", line).split()) for line in reply.text.replace("<answer>", "\n").splitlines()]
    if lines and (last := _LAST_LINE.fullmatch(lines[-1])):
        return cast(Ruling, last[1].upper())
    said = {found[1].upper() for found in _MENTION.finditer(" ".join(lines)) if found[0].lower() not in edited.lower()}
    return cast(Ruling, said.pop()) if len(said) == 1 else None


def knows(case: NoteCase) -> bool:
    """Return whether the scripted referee can check every edit of this note."""
    statements = sample_language.read(case.clean or ())
    return statements is not None and sample_language.is_sound(statements)


def scripted_ruling(messages: Sequence[Message], case: NoteCase) -> str:
    """Rule as the scripted referee. On a real note it serves only the audit, and accepts just the known edits."""
    shown, note = json.loads(messages[1].content), case.clean or ()
    edit = Edit(sentence=note.index(shown["before"]), text=shown["after"])
    if knows(case):
        statements = sample_language.read(edit.applied_to(note))
        ruling = "INVALID" if statements is None else "SAME" if sample_language.is_sound(statements) else "CHANGED"
    elif edit.text in {known.text for known in known_edits.errors(case)}:
        ruling = "CHANGED"
    else:
        ruling = "SAME" if edit.text in {known.text for known in known_edits.rewordings(case)} else "INVALID"
    return f"Verdict: {ruling}"
