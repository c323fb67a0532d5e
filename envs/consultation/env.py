"""The rules of a consultation, and how it is scored."""

from collections import Counter
from dataclasses import dataclass, field

from envs.consultation.case import ConsultationCase, Fact
from envs.consultation.moves import Question, Verdict, parse_move
from envs.consultation.patient import DOES_NOT_KNOW, cannot_answer, fact_told, scripted_answer
from envs.consultation.settings import ConsultationConfig
from envs.consultation.wording import BUDGETS, Fault, Wording
from envs.core import Chat, Env, Episode, Message, OutOfTokens
from envs.core.scripted import Script
from rewards import words
from rewards.diagnosis import aliases, gives_away, names_disease

_OVERLAP = {score.__name__: score for score in (words.concise_f1, words.content_f1, words.published_f1)}
_COUNTED = ("turns", "valid_actions", "invalid_actions", "effective_actions", "new_facts", "withheld_replies")


@dataclass
class _Visit:
    case: ConsultationCase
    doctor: Chat
    patient: Chat
    asked: list[str] = field(default_factory=list)
    learned: set[Fact] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)


class Consultation(Env[ConsultationCase]):
    ability = "consultation"
    roles = ("doctor", "patient")
    scripted_roles = ("patient",)
    case_type = ConsultationCase
    config_type = ConsultationConfig
    headline = ("diagnosis_accuracy", "diagnosis_f1", "turns")
    config: ConsultationConfig

    def __init__(self, config: ConsultationConfig) -> None:
        super().__init__(config)
        self.wording = Wording(config.prompts)

    async def play(self, case: ConsultationCase, episode: Episode) -> None:
        budget = self._longest_budget
        if self.config.max_turns == -1 and episode.training:
            budget = episode.rng.choice(BUDGETS)
        doctor = episode.chat("doctor", system=self.wording.doctor_briefing(case, budget))
        visit = _Visit(case, doctor, episode.chat("patient", system=self.wording.patient_briefing(case)))

        verdict = None
        try:
            verdict = await self._consult(visit, budget, episode)
        except OutOfTokens as full:
            if full.role != "doctor" or not visit.counts["turns"]:
                raise
            episode.stopped("out_of_tokens")
        if episode.stop_reason != "diagnosed":
            doctor.reward(out_of_turns=self.config.rewards.out_of_turns)
        episode.log(turn_budget=budget, reference=case.ground_truth.diagnosis, diagnosis=verdict and verdict.diagnosis)
        episode.measure(**{name: visit.counts[name] for name in _COUNTED}, **_agreement(verdict or Verdict(""), case))

    async def _consult(self, visit: _Visit, budget: int, episode: Episode) -> Verdict | None:
        prompt = self.wording.turn(visit.case.complaint, budget)
        for turns_left in reversed(range(budget)):
            move = parse_move((await visit.doctor.ask(prompt)).raw)
            fault = self._fault(move, visit)
            visit.counts.update(["turns", "invalid_actions" if fault else "valid_actions"])
            if fault:
                visit.doctor.reward(**{fault: getattr(self.config.rewards, fault)})
                prompt = self.wording.turn("", turns_left, fault)
            elif isinstance(move, Question):
                prompt = self.wording.turn(await self._put_to_patient(move.text, visit), turns_left)
            elif isinstance(move, Verdict):
                visit.counts["effective_actions"] += 1
                visit.doctor.reward(**self._grade(move, visit.case))
                episode.stopped("diagnosed")
                return move
        episode.stopped("out_of_turns")
        if episode.training:
            return None
        # Outside training the doctor is asked once more. That verdict is measured, and earns nothing.
        move = parse_move((await visit.doctor.ask(prompt)).raw)
        return move if isinstance(move, Verdict) else None

    def _fault(self, move: Question | Verdict | None, visit: _Visit) -> Fault | None:
        if move is None:
            return "malformed"
        if isinstance(move, Verdict):
            return "malformed" if visit.case.ground_truth.recommendation and not move.recommendation else None
        if not move.single:
            return "not_one_question"
        if any(words.similarity(move.text, earlier) >= self.config.repeat_similarity for earlier in visit.asked):
            return "repeated_question"
        return None

    async def _put_to_patient(self, question: str, visit: _Visit) -> str:
        case, rewards = visit.case, self.config.rewards
        visit.asked.append(question)
        answer = (await visit.patient.ask(question)).text
        if self.config.withhold_diagnosis and gives_away(answer, case.ground_truth.diagnosis, known=case.complaint):
            # The patient's slip is not the doctor's fault, and the doctor cannot tell it from not knowing.
            visit.counts["withheld_replies"] += 1
            return DOES_NOT_KNOW
        if cannot_answer(question, answer, case):
            visit.doctor.reward(unanswered=rewards.unanswered)
            return answer or DOES_NOT_KNOW
        visit.counts["effective_actions"] += 1
        visit.doctor.reward(answered=rewards.answered)
        fact = fact_told(question, answer, case)
        if fact and fact not in visit.learned and words.content_words(str(fact)) - words.content_words(case.complaint):
            visit.learned.add(fact)
            visit.counts["new_facts"] += 1
            if len(visit.learned) <= rewards.max_paid_facts:
                visit.doctor.reward(new_fact=rewards.new_fact)
        return answer

    def _grade(self, verdict: Verdict, case: ConsultationCase) -> dict[str, float]:
        rewards, truth = self.config.rewards, case.ground_truth
        overlap = _OVERLAP[rewards.overlap]
        parts = {"diagnosis": rewards.diagnosis * max(overlap(verdict.diagnosis, name) for name in _names(case))}
        if truth.recommendation:
            parts["recommendation"] = rewards.recommendation * overlap(verdict.recommendation, truth.recommendation)
        return parts

    @property
    def _longest_budget(self) -> int:
        return BUDGETS[-1] if self.config.max_turns == -1 else self.config.max_turns

    def opening(self, case: ConsultationCase) -> list[Message]:
        return self.wording.opening(case, self._longest_budget)

    def script(self, role: str, case: ConsultationCase) -> Script:
        return lambda messages: scripted_answer(messages[-1].content, case)


def _names(case: ConsultationCase) -> list[str]:
    return aliases(case.ground_truth.diagnosis) if case.named else [case.ground_truth.diagnosis]


def _agreement(verdict: Verdict, case: ConsultationCase) -> dict[str, float]:
    truth = case.ground_truth
    metrics = {"diagnosis_f1": max(words.content_f1(verdict.diagnosis, name) for name in _names(case))}
    if case.named:
        metrics["diagnosis_accuracy"] = names_disease(verdict.diagnosis, truth.diagnosis)
    if truth.recommendation:
        metrics["recommendation_f1"] = words.content_f1(verdict.recommendation, truth.recommendation)
    return metrics
