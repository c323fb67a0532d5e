"""Ask the judge model for a grade from 0 to 5."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from envs.consultation.wording import Wording
from envs.core import Episode, Message
from envs.core.exhibit import exhibit
from envs.core.judging import Scale, ask_verdict
from rewards.words import concise_f1, content_words

TOP_GRADE = 5
Subject = Literal["diagnosis", "recommendation", "questions"]
GRADE = Scale[float]("grade", tuple(range(TOP_GRADE + 1)), synonyms=("score",))


@dataclass(frozen=True)
class Judge:
    episode: Episode
    wording: Wording

    async def grade(self, subject: Subject, reference: str, answer: str) -> float:
        """Return the judge's grade of the answer. A missing grade fails the episode, and never counts as 0."""
        if not answer:
            return 0.0
        chat = self.episode.chat("judge", system=self.wording.judge_briefing(subject))
        shown = exhibit(reference=reference, answer=answer)
        return (await ask_verdict(chat, shown, GRADE, f"{reference}\n{answer}")).value


def scripted_grade(messages: Sequence[Message]) -> str:
    """Grade by word overlap, in place of a judge model."""
    shown = json.loads(messages[1].content)
    reference, answer = shown["reference"], shown["answer"]
    if answer.endswith("?"):
        questions = answer.splitlines()
        share = sum(bool(content_words(text) & content_words(reference)) for text in questions) / len(questions)
    else:
        share = concise_f1(answer, reference)
    return json.dumps({GRADE.key: round(TOP_GRADE * share)})
