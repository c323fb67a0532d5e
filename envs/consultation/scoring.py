"""Score the doctor's diagnosis and recommendation: by meaning, by shared words, or by a judge's grade from 0 to 5."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from envs.consultation.case import ConsultationCase
from envs.consultation.replies import Verdict
from envs.core import Episode, Message
from envs.core.episode import Scorer
from envs.core.judging import Scale, ask_together, ask_verdict, quote_as_json
from rewards import words
from rewards.diagnosis import aliases, concise_diagnosis_f1, is_name, names_disease
from rewards.entailment import MAIN_SHARE, Grade, grade_claims, grade_diagnosis, named_share
from rewards.same_disease import Synonyms, same_disease
from rewards.words import concise_f1, content_words, name_words

TOP_GRADE = 5
Subject = Literal["diagnosis", "recommendation", "questions"]
GRADE = Scale[float]("grade", tuple(range(TOP_GRADE + 1)), synonyms=("score",))
Overlap = Callable[[str, str], float]
_WORD_OVERLAP: dict[str, tuple[Overlap, Overlap]] = {
    "concise_f1": (concise_diagnosis_f1, words.concise_f1),
    "content_f1": (words.content_f1, words.content_f1),
    "published_f1": (words.published_f1, words.published_f1),
}
"""Each value of `env.rewards.overlap` here has one scoring function for diagnoses and one for recommendations."""
_RIGHT_GRADE = 4


@dataclass(frozen=True)
class Judge:
    episode: Episode
    briefing: Callable[[Subject], str]

    async def grade(self, subject: Subject, reference: str, answer: str) -> float:
        """Return the judge's grade of the answer. A missing grade fails the episode, and never counts as 0."""
        if not answer:
            return 0.0
        chat = self.episode.chat("judge", system=self.briefing(subject))
        shown = quote_as_json(reference=reference, answer=answer)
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


def without_models(overlap: str, synonyms: Synonyms) -> tuple[Overlap, Overlap]:
    """Return the functions that come nearest to the reward and need no model, on which baselines are fitted."""

    def of_diagnosis(stated: str, reference: str) -> float:
        return float((names_disease if is_name(reference) else named_share)(stated, reference, synonyms))

    return _WORD_OVERLAP.get(overlap, (of_diagnosis, words.concise_f1))


async def grades(judge: Judge, verdict: Verdict, case: ConsultationCase) -> dict[str, float]:
    """Return the judge's grade of each part of the verdict that the case has a reference for."""
    parts: list[Subject] = ["diagnosis", "recommendation"] if case.ground_truth.recommendation else ["diagnosis"]
    asked = [judge.grade(part, getattr(case.ground_truth, part), getattr(verdict, part)) for part in parts]
    return dict(zip(parts, await ask_together(asked), strict=True))


async def relevance(judge: Judge, questions: Sequence[str], case: ConsultationCase) -> float:
    patient = " ".join([case.complaint, *map(str, case.facts), f"Diagnosis: {case.ground_truth.diagnosis}"])
    return await judge.grade("questions", patient, "\n".join(" ".join(text.split()) for text in questions))


async def score(
    verdict: Verdict,
    case: ConsultationCase,
    graded: dict[str, float],
    episode: Episode,
    overlap: str,
    synonyms: Synonyms,
    entailment: Scorer | None,
) -> dict[str, float]:
    """Record the verdict's metrics, and return each part's share of its reward. `graded` has any judge's grades."""
    found = {f"{part}_f1": share for part, share in _overlaps("content_f1", verdict, case).items()}
    if overlap == "meaning":
        meant = await _by_meaning(verdict, case, synonyms, entailment)
        shares = {part: grade.share for part, grade in meant.items()}
        found |= {f"{part}_ungraded": not grade.can_tell for part, grade in meant.items()}
        found["diagnosis_accuracy"] = shares["diagnosis"] >= MAIN_SHARE
    elif overlap == "judge":
        shares = {part: grade / TOP_GRADE for part, grade in graded.items()}
    else:
        shares = _overlaps(overlap, verdict, case)
    if case.named:
        found["diagnosis_accuracy"] = names_disease(verdict.diagnosis, case.ground_truth.diagnosis, synonyms)
    elif graded:
        found["diagnosis_accuracy"] = graded["diagnosis"] >= _RIGHT_GRADE
    if graded:
        found |= {f"{part}_grade": grade for part, grade in graded.items()}
        found["judge_score"] = 100 / TOP_GRADE * sum(graded.values()) / len(graded)
    episode.measure(**found)
    if "diagnosis_accuracy" in found:
        wording = " ".join(sorted(name_words(verdict.diagnosis)))
        episode.answered(wording or None, correct=bool(found["diagnosis_accuracy"]))
    return shares


async def _by_meaning(
    verdict: Verdict, case: ConsultationCase, synonyms: Synonyms, entailment: Scorer | None
) -> dict[str, Grade]:
    async def ask_model(premise: str, hypothesis: str) -> Any:
        assert entailment is not None
        return await entailment(json.dumps([premise, hypothesis], ensure_ascii=False), False)

    truth, relate = case.ground_truth, None if entailment is None else ask_model
    if case.named:
        same = same_disease(verdict.diagnosis, truth.diagnosis, synonyms)
        found = {"diagnosis": Grade(float(bool(same)), can_tell=same is not None)}
    else:
        found = {"diagnosis": await grade_diagnosis(verdict.diagnosis, truth.diagnosis, relate, synonyms)}
    if truth.recommendation:
        found["recommendation"] = await grade_claims(verdict.recommendation, truth.recommendation, relate)
    return found


def _overlaps(kind: str, verdict: Verdict, case: ConsultationCase) -> dict[str, float]:
    truth, (of_diagnosis, of_recommendation) = case.ground_truth, _WORD_OVERLAP[kind]
    names = aliases(truth.diagnosis) if case.named else [truth.diagnosis]
    shares = {"diagnosis": max(of_diagnosis(verdict.diagnosis, name) for name in names)}
    if truth.recommendation:
        shares["recommendation"] = of_recommendation(verdict.recommendation, truth.recommendation)
    return shares
