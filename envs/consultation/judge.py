"""Asking the judge for a grade from 0 to 5."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from envs.consultation.wording import Wording
from envs.core import Episode, Message, Reply, RoleFailed
from rewards.words import concise_f1, content_words

TOP_GRADE = 5
Subject = Literal["diagnosis", "recommendation", "questions"]

_REMINDER = f'Reply with one line: "Grade: " and a whole number from 0 to {TOP_GRADE}.'
_MARKUP = re.compile(r"</?answer>|\\boxed|[*_`$\"{}\[\]]")
_NUMBER = r"(-?\d{1,3}(?:\.\d{1,3})?)(?: ?(?:/|out of) ?(\d{1,3}))?(?! ?(?:[-/%]|to) ?\d|\.?\d)"
_ALONE = re.compile(rf"{_NUMBER}\.?")
_LABELLED = re.compile(rf"\b(?:grade|score)(?: is| of)? ?[:=]? ?{_NUMBER}", re.IGNORECASE)


@dataclass(frozen=True)
class Judge:
    episode: Episode
    wording: Wording

    async def grade(self, subject: Subject, reference: str, answer: str) -> float:
        """A judge that gives no grade fails the episode. It never counts as 0."""
        if not answer:
            return 0.0
        chat = self.episode.chat("judge", system=self.wording.judge_briefing(subject))
        for prompt in (exhibit(reference, answer), _REMINDER):
            reply = await chat.ask(prompt)
            if (grade := read_grade(reply, answer)) is not None:
                return grade
        hint = "; raise roles.judge.max_tokens" if reply.cut else ""
        raise RoleFailed("no_grade", f"the judge gave the {subject} no grade from 0 to {TOP_GRADE} in two tries{hint}")


def exhibit(reference: str, answer: str) -> str:
    """The texts as JSON strings. No quote, line break, tag or role marker in them survives as one."""

    def quoted(text: str) -> str:
        return re.sub(r"[<>\[\]]", lambda match: f"\\u{ord(match[0]):04x}", json.dumps(text, ensure_ascii=False))

    return f'{{"reference": {quoted(reference)}, "answer": {quoted(answer)}}}'


def read_grade(reply: Reply, judged: str) -> float | None:
    """A last line that is a number, or else the last "Grade: N". One quoted from the judged text is not the judge's."""
    if reply.cut:
        return None
    text, judged = reply.text, _plain(judged).casefold()
    last_line = text.replace("<answer>", "\n").rpartition("\n")[2]
    bare = "" if last_line.lstrip().startswith('"') else _plain(last_line)
    found = _ALONE.fullmatch(bare) or _LABELLED.fullmatch(bare.removesuffix("."))
    if found is None:
        own = (match for match in _LABELLED.finditer(_plain(text)) if match[0].casefold() not in judged)
        found = next(reversed(list(own)), None)
    if found is None or found[2] not in (None, str(TOP_GRADE)) or not 0 <= float(found[1]) <= TOP_GRADE:
        return None
    return float(found[1])


def _plain(text: str) -> str:
    return " ".join(_MARKUP.sub(" ", text).split())


def scripted_grade(messages: Sequence[Message]) -> str:
    """A stand-in that knows words and no meaning. Like a real judge, it quotes the answer before it grades."""
    shown = json.loads(messages[1].content)
    reference, answer = shown["reference"], shown["answer"]
    if answer.endswith("?"):
        questions = answer.splitlines()
        share = sum(bool(content_words(text) & content_words(reference)) for text in questions) / len(questions)
    else:
        share = concise_f1(answer, reference)
    return f"1. The answer is: {json.dumps(answer)}\nGrade: {round(TOP_GRADE * share)}".replace("<think>", "")
