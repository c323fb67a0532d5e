"""The symptoms environment answers the doctor's questions from the case's record, and scores the diagnosis."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import Field

from envs.core import Chat, Env, EnvConfig, Episode, Message, OutOfTokens, Reply, Strategy
from envs.core.env import Settings
from envs.symptoms.case import SymptomCase
from envs.symptoms.replies import Diagnosis, Question, disease_named, read_move, symptom_named
from envs.symptoms.strategies import strategies
from envs.symptoms.wording import SPOKEN, Wording


class Rewards(Settings):
    diagnosis: float
    question: float
    found_symptom: float
    invalid: float


class SymptomsConfig(EnvConfig):
    max_questions: int = Field(ge=0)
    prompts: Path | None
    rewards: Rewards


@dataclass
class _Visit:
    case: SymptomCase
    doctor: Chat
    known: set[str] = field(default_factory=set)
    """The symptoms that the patient has brought up or been asked about."""
    turns: int = 0
    invalid: int = 0


class Symptoms(Env[SymptomCase]):
    ability = "symptoms"
    roles = ("doctor",)
    case_type = SymptomCase
    config_type = SymptomsConfig
    headline = ("accuracy", "symptom_recall", "turns")
    config: SymptomsConfig

    def __init__(self, config: SymptomsConfig) -> None:
        super().__init__(config)
        self.wording = Wording(config.prompts)

    async def play(self, case: SymptomCase, episode: Episode) -> None:
        briefing, complaint = self.opening(case)
        visit = _Visit(case, episode.chat("doctor", system=briefing.content), {each.name for each in case.explicit})
        try:
            stated = await self._consult(visit, complaint.content)
            episode.stopped("diagnosed" if stated else "out_of_turns")
        except OutOfTokens:
            if not visit.doctor.has_replied:
                raise
            stated = None
            episode.stopped("out_of_tokens")
        disease = disease_named(stated.text, case.all_diseases) if stated else None
        right, rewards = disease == case.ground_truth, self.config.rewards
        visit.invalid += disease is None
        found = sum(each.name in visit.known for each in case.implicit)
        visit.doctor.reward(
            diagnosis=rewards.diagnosis * right,
            question=rewards.question * visit.turns,
            found_symptom=rewards.found_symptom * found,
            invalid=rewards.invalid * visit.invalid,
        )
        episode.measure(accuracy=right, turns=visit.turns, invalid_replies=visit.invalid)
        if case.implicit:
            episode.measure(symptom_recall=found / len(case.implicit))
        episode.log(reference=case.ground_truth, diagnosis=disease)
        episode.answered(disease, correct=right)

    async def _consult(self, visit: _Visit, prompt: str) -> Diagnosis | None:
        for questions_left in reversed(range(self.config.max_questions)):
            move = read_move(await visit.doctor.ask(prompt))
            if isinstance(move, Diagnosis):
                return move
            visit.turns += 1
            prompt = self._answer(move, visit, questions_left)
        move = read_move(await visit.doctor.ask(prompt), concluding=True)
        return move if isinstance(move, Diagnosis) else None

    def _answer(self, question: Question | None, visit: _Visit, questions_left: int) -> str:
        name = symptom_named(question.text, visit.case.all_symptoms) if question else None
        if question is None or name in visit.known:
            visit.invalid += 1
            return self.wording.turn("", questions_left, "repeated" if question else "malformed")
        if name:
            visit.known.add(name)
        return self.wording.turn(SPOKEN[visit.case.answer_to(name)], questions_left)

    def opening(self, case: SymptomCase) -> list[Message]:
        return self.wording.opening(case, self.config.max_questions)

    def strategies(self, train: Sequence[SymptomCase]) -> list[Strategy]:
        return strategies(train, self.config.max_questions)

    def typed(self, text: str) -> str:
        return text if read_move(Reply(text)) else str(Diagnosis(text))
