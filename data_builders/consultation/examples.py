"""A consultation case's prompt and SFT dialogue, and the cases and verdicts of `medrl agreement`."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from data_builders.dataset import Dataset, Example, Turn
from data_builders.reader import Row
from data_builders.spool import Spool
from envs.consultation.case import ConsultationCase, Fact, Reference
from envs.consultation.env import BUDGETS, TaskPrompts
from envs.consultation.orders import tests_named, widest_names
from envs.consultation.patient import fact_asked_for
from envs.consultation.replies import Order, Question, Verdict, read_move, write_move
from envs.core import Reply
from envs.core.episode import derive_seed
from rewards.diagnosis import gives_away, is_name

_ROUTINE_QUESTIONS = {
    "I need the course of the illness.": "When did it start, and was that days, weeks or months ago?",
    "Earlier illness may matter.": "What is your past medical history?",
    "Signs would narrow this down.": "What did the physical examination find?",
    "Drugs can cause or mask this.": "Which medications are you taking?",
    "Fever would point to infection.": "Have you had a fever or a raised temperature?",
    "The nature of any pain is telling.": "Is it painful or tender anywhere?",
    "Tests could settle it.": "What did your blood tests or imaging show?",
}
_MAX_ROUTINE_QUESTIONS, _MAX_ROUTINE_ORDERS = 3, 2
_WHOLE_VERDICT = re.compile(r"</answer>|\bdiagnosis\W{0,3}[:：]", re.IGNORECASE)


@dataclass(frozen=True)
class Exchange:
    doctor: str
    patient: str = ""
    """Empty after the doctor's verdict."""
    train: bool = True


@dataclass
class Consultations(Dataset):
    examples: Spool[Example] = field(default_factory=Spool)
    prompts: TaskPrompts = field(default_factory=TaskPrompts)

    def add(self, case: ConsultationCase, exchanges: Sequence[Exchange], split: str | None = None) -> None:
        # The demonstration states a budget that it keeps to, drawn as in training.
        budgets = [budget for budget in BUDGETS if budget >= len(exchanges)] or [len(exchanges)]
        budget = random.Random(derive_seed(case.id)).choice(budgets)
        dialogue = [Turn.of(message) for message in self.prompts.opening(case, budget)]
        for used, exchange in enumerate(exchanges, 1):
            dialogue.append(Turn("assistant", exchange.doctor, exchange.train))
            if used < len(exchanges):
                dialogue.append(Turn("user", self.prompts.turn(exchange.patient, budget - used)))
        prompt = self.prompts.opening(case, BUDGETS[-1])
        story = " ".join([case.complaint, *map(str, case.facts), *map(str, case.record)])
        self.examples.append(Example(case, prompt, [dialogue] if exchanges else [], split, text=story))

    def add_with_routine_dialogue(self, case: ConsultationCase) -> None:
        """Add a case that has no dialogue. Its SFT doctor asks and orders by routine, then gives the true diagnosis."""
        truth, known = case.ground_truth, case.without_results() if self.prompts.tests else case
        exchanges: list[Exchange] = []
        told: set[Fact] = set()
        for thought, question in _ROUTINE_QUESTIONS.items():
            fact = fact_asked_for(question, known)
            if fact and fact not in told and not gives_away(fact.text, truth.diagnosis, case.complaint):
                told.add(fact)
                exchanges.append(Exchange(write_move(thought, Question(question)), fact.text))
        del exchanges[_MAX_ROUTINE_QUESTIONS:]
        exchanges += self._orders(case) if self.prompts.tests else ()
        verdict = write_move("I have heard enough to decide.", Verdict(truth.diagnosis, truth.recommendation))
        self.add(case, [*exchanges, Exchange(verdict)])

    def order(self, case: ConsultationCase, name: str, thought: str) -> Exchange:
        results = self.prompts.results(case, tests_named(name, case.record), "unavailable", withhold=True)
        return Exchange(write_move(thought, Order(name)), results)

    def _orders(self, case: ConsultationCase) -> list[Exchange]:
        """Return orders for the record's last entries, since a record tends to end with the decisive test."""
        names = widest_names(case.record)[-_MAX_ROUTINE_ORDERS:]
        return [self.order(case, name, "This result would narrow it down.") for name in names]

    def without_giveaways(self, facts: Sequence[Fact], diagnosis: str, complaint: str) -> tuple[Fact, ...]:
        kept = tuple(fact for fact in facts if not gives_away(str(fact), diagnosis, known=complaint))
        self.counts["facts dropped for naming the diagnosis"] += len(facts) - len(kept)
        return kept


def labelled_cases(env: object, rows: Sequence[Row]) -> Iterator[ConsultationCase]:
    for row in rows:
        truth = Reference(**{"diagnosis": "Malaise", row.text("field"): row.text("reference")})
        own = {"id": row.place, "patient": row.place, "ground_truth": truth, "named": is_name(truth.diagnosis)}
        yield ConsultationCase.model_validate(own | {"complaint": "I feel ill.", "facts": [{"text": "I am tired."}]})


def as_reply(env: object, case: ConsultationCase, part: str, text: str) -> str:
    """Return a well-formed verdict with the text as one part, and the reference as the other."""
    if not getattr(case.ground_truth, part):
        raise ValueError(f"its case has no {part} to compare with")
    if _WHOLE_VERDICT.search(text):
        text = getattr(read_move(Reply(text), concluding=True), part, "")
    return write_move("", Verdict(**vars(case.ground_truth) | {part: text.removeprefix("Recommendation:")}))
