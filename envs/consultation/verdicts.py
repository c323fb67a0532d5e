"""Compute the rewards and metrics of the doctor's verdict: a diagnosis and a recommendation."""

from collections.abc import Callable, Sequence

from envs.consultation.case import ConsultationCase
from envs.consultation.judge import TOP_GRADE, Judge, Subject
from envs.consultation.moves import Verdict
from envs.consultation.settings import Rewards
from envs.core.judging import ask_together
from rewards import words
from rewards.diagnosis import aliases, concise_diagnosis_f1, names_disease

Overlap = Callable[[str, str], float]

WORD_OVERLAP: dict[str, tuple[Overlap, Overlap]] = {
    "concise_f1": (concise_diagnosis_f1, words.concise_f1),
    "content_f1": (words.content_f1, words.content_f1),
    "published_f1": (words.published_f1, words.published_f1),
}
"""Each value of `env.rewards.overlap` here has one scoring function for diagnoses and one for recommendations."""
_RIGHT_GRADE = 4


async def grades(judge: Judge, verdict: Verdict, case: ConsultationCase) -> dict[str, float]:
    """Return the judge's grade of each part of the verdict that the case has a reference for."""
    parts: list[Subject] = ["diagnosis", "recommendation"] if case.ground_truth.recommendation else ["diagnosis"]
    asked = [judge.grade(part, getattr(case.ground_truth, part), getattr(verdict, part)) for part in parts]
    return dict(zip(parts, await ask_together(asked), strict=True))


async def relevance(judge: Judge, questions: Sequence[str], case: ConsultationCase) -> float:
    patient = " ".join([case.complaint, *map(str, case.facts), f"Diagnosis: {case.ground_truth.diagnosis}"])
    return await judge.grade("questions", patient, "\n".join(" ".join(text.split()) for text in questions))


def earnings(verdict: Verdict, case: ConsultationCase, graded: dict[str, float], rewards: Rewards) -> dict[str, float]:
    if rewards.overlap == "judge":
        shares = {part: grade / TOP_GRADE for part, grade in graded.items()}
    else:
        shares = _overlaps(rewards.overlap, verdict, case)
    return {part: getattr(rewards, part) * share for part, share in shares.items()}


def metrics(verdict: Verdict, case: ConsultationCase, graded: dict[str, float]) -> dict[str, float]:
    """Return the verdict's metrics. `graded` is empty if no judge was asked."""
    found = {f"{part}_f1": share for part, share in _overlaps("content_f1", verdict, case).items()}
    if case.named:
        found["diagnosis_accuracy"] = names_disease(verdict.diagnosis, case.ground_truth.diagnosis)
    elif graded:
        found["diagnosis_accuracy"] = graded["diagnosis"] >= _RIGHT_GRADE
    if graded:
        found |= {f"{part}_grade": grade for part, grade in graded.items()}
        found["judge_score"] = 100 / TOP_GRADE * sum(graded.values()) / len(graded)
    return found


def _overlaps(kind: str, verdict: Verdict, case: ConsultationCase) -> dict[str, float]:
    truth, (of_diagnosis, of_recommendation) = case.ground_truth, WORD_OVERLAP[kind]
    names = aliases(truth.diagnosis) if case.named else [truth.diagnosis]
    shares = {"diagnosis": max(of_diagnosis(verdict.diagnosis, name) for name in names)}
    if truth.recommendation:
        shares["recommendation"] = of_recommendation(verdict.recommendation, truth.recommendation)
    return shares
