"""Answer as the scripted patient, and work out which fact any patient's answer conveys."""

import re

from envs.consultation.case import ConsultationCase, Fact
from rewards.words import content_words

DOES_NOT_KNOW = "I don't know."

_IGNORANCE = re.compile(
    r"\b(?:(?:don['’]?t|do not) (?:really )?(?:know|remember|recall|have (?:that|this|any) information)"
    r"|(?:not sure|no idea|unsure)|(?:can['’]?t|cannot|unable to) (?:say|answer|tell|remember|recall))\b"
    r"|不(?:太|很)?(?:知道|清楚|记得|記得|确定|確定)|记不[清得]|说不[清准]|无法回答",
    re.IGNORECASE,
)


def fact_asked_for(question: str, case: ConsultationCase) -> Fact | None:
    """Return the fact that shares the most content words with the question. In a tie, the shortest wins."""
    asked = content_words(question)
    fitting = [fact for fact in case.facts if not asked.isdisjoint(fact.words)]
    return max(fitting, key=lambda fact: (len(asked & fact.words), -len(fact.words)), default=None)


def scripted_answer(question: str, case: ConsultationCase) -> str:
    fact = fact_asked_for(question, case)
    if fact is None:
        return case.complaint if content_words(question) & {"repeat", "restate"} else DOES_NOT_KNOW
    return fact.text


def fact_told(question: str, answer: str, case: ConsultationCase) -> Fact | None:
    """Return the case's fact that an answer conveys. What a patient makes up or echoes from the question is none."""
    asked = fact_asked_for(question, case)
    if asked is not None and asked.text == answer:
        return asked
    said = content_words(answer)
    own = said - content_words(question) - content_words(case.complaint)
    # Half of a fact's words must be in the answer, and not all of them lent by the doctor or the complaint.
    told = [
        fact for fact in case.facts if own & (words := content_words(fact.text)) and 2 * len(said & words) >= len(words)
    ]
    if told:
        return max(told, key=lambda fact: len(said & content_words(fact.text)))
    if asked is not None and _polarity(answer) is not None and _polarity(answer) == _polarity(asked.text):
        return asked
    return None


def _polarity(text: str) -> str | None:
    opening = re.match(r"\W*(yes|no)\b", text, re.IGNORECASE)
    return opening[1].lower() if opening else None


def cannot_answer(question: str, answer: str, case: ConsultationCase) -> bool:
    """Return whether the answer is empty, or pleads ignorance and tells no fact. An apology alone is no refusal."""
    return not answer or (_IGNORANCE.search(answer) is not None and fact_told(question, answer, case) is None)
