"""Ask the judge model for a grade from 0 to 5, and parse its reply."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from envs.consultation.wording import Wording
from envs.core import Episode, Message, Reply, RoleFailed
from envs.core.exhibit import exhibit
from rewards.words import concise_f1, content_words

TOP_GRADE = 5
Subject = Literal["diagnosis", "recommendation", "questions"]

_REMINDER = f'Reply with one line: "Grade: " and a whole number from 0 to {TOP_GRADE}.'
_MARKUP = re.compile(r"</?answer>|\\boxed|[*_`$\"{}\[\]]")
_NUMBER = r"(?P<grade>-?\d{1,3}(?:\.\d{1,3})?)(?: ?(?:/|out of) ?(?P<top>\d{1,3}))?(?! ?(?:[-/%]|to) ?\d|\.?\d)"
_ALONE = re.compile(_NUMBER)
_LINE = re.compile(rf"(?:the |my |final |overall )*(?P<said>(?:grade|score)(?: is)? ?[:=]? ?{_NUMBER})", re.IGNORECASE)
# Within a sentence it takes a colon, since "a grade 2 sprain" is medicine.
_LABELLED = re.compile(rf"\b(?:grade|score)(?: is)? ?[:=] ?{_NUMBER}", re.IGNORECASE)


@dataclass(frozen=True)
class Judge:
    episode: Episode
    wording: Wording

    async def grade(self, subject: Subject, reference: str, answer: str) -> float:
        """Return the judge's grade of the answer. A missing grade fails the episode, and never counts as 0."""
        if not answer:
            return 0.0
        chat = self.episode.chat("judge", system=self.wording.judge_briefing(subject))
        for prompt in (exhibit(reference=reference, answer=answer), _REMINDER):
            reply = await chat.ask(prompt)
            if (grade := read_grade(reply, f"{reference} {answer}")) is not None:
                return grade
        hint = "; raise roles.judge.max_tokens" if reply.cut else ""
        raise RoleFailed("no_grade", f"the judge gave the {subject} no grade from 0 to {TOP_GRADE} in two tries{hint}")


def read_grade(reply: Reply, judged: str) -> float | None:
    """Return the last line's grade, or else the one that all mentions agree on. Quotes of `judged` do not count."""
    if reply.cut:
        return None
    judged = _plain(judged).casefold()
    lines = reply.text.replace("<answer>", "\n").splitlines() or [""]
    lines = ["" if line.lstrip().startswith('"') else _plain(line).removesuffix(".") for line in lines]
    on_a_line = [_LINE.fullmatch(line) for line in lines]
    if last := _ALONE.fullmatch(lines[-1]):
        return _in_range(last)
    if (last := on_a_line[-1]) and last["said"].casefold() not in judged:
        return _in_range(last)
    in_prose = (found for found in _LABELLED.finditer(_plain(reply.text)) if found[0].casefold() not in judged)
    grades = {_in_range(found) for found in (*on_a_line, *in_prose) if found}
    return grades.pop() if len(grades) == 1 else None


def _in_range(found: re.Match[str]) -> float | None:
    grade = float(found["grade"])
    return grade if found["top"] in (None, str(TOP_GRADE)) and 0 <= grade <= TOP_GRADE else None


def _plain(text: str) -> str:
    return " ".join(_MARKUP.sub(" ", text).split())


def scripted_grade(messages: Sequence[Message]) -> str:
    """Grade by word overlap, in place of a judge model. Like a real judge, quote the answer before the grade."""
    shown = json.loads(messages[1].content)
    reference, answer = shown["reference"], shown["answer"]
    if answer.endswith("?"):
        questions = answer.splitlines()
        share = sum(bool(content_words(text) & content_words(reference)) for text in questions) / len(questions)
    else:
        share = concise_f1(answer, reference)
    return f"1. The answer is: {json.dumps(answer)}\nGrade: {round(TOP_GRADE * share)}".replace("<think>", "")
