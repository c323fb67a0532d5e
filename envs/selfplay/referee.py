"""Ask the referee model what kind of edit the injector made. It is never told which kind was asked for."""

import json
from collections.abc import Sequence
from typing import Literal, cast, get_args

from envs.core import Episode, Message
from envs.core.judging import NoVerdict, Scale, ask_verdict, quote_as_json
from envs.selfplay import known_edits
from envs.selfplay.case import Edit, NoteCase, as_text
from envs.selfplay.replies import TaskPrompts

Ruling = Literal["CHANGED", "SAME", "INVALID", "UNSURE"]
RULING = Scale[str]("verdict", get_args(Ruling))


async def rule(episode: Episode, prompts: TaskPrompts, note: Sequence[str], edit: Edit) -> Ruling | None:
    """Return the referee's ruling on the edit, or None if two tries bring none."""
    chat = episode.chat("referee", system=prompts.briefing["referee"])
    shown = quote_as_json(note=as_text(note), before=note[edit.sentence], after=edit.text)
    try:
        return cast(Ruling, (await ask_verdict(chat, shown, RULING, edit.text)).value)
    except NoVerdict:
        return None


def knows(case: NoteCase) -> bool:
    """Return whether the scripted referee can check every edit of this note."""
    statements = known_edits.read_statements(case.clean or ())
    return statements is not None and known_edits.is_sound(statements)


def scripted_ruling(messages: Sequence[Message], case: NoteCase) -> str:
    """Rule as the scripted referee. On a real note it serves only the audit, and accepts just the known edits."""
    shown, note = json.loads(messages[1].content), case.clean or ()
    edit = Edit(sentence=note.index(shown["before"]), text=shown["after"])
    if knows(case):
        statements = known_edits.read_statements(edit.applied_to(note))
        ruling = "INVALID" if statements is None else "SAME" if known_edits.is_sound(statements) else "CHANGED"
    elif edit.text in {known.text for known in known_edits.errors(case)}:
        ruling = "CHANGED"
    else:
        ruling = "SAME" if edit.text in {known.text for known in known_edits.rewordings(case)} else "INVALID"
    return f"Verdict: {ruling}"
