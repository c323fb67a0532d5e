"""Render the prompts of the doctor, the patient and the judge, which RL and the SFT files share."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Literal

from envs.consultation.case import ConsultationCase
from envs.consultation.orders import RecordEntry, is_absent, is_specific
from envs.consultation.patient import DOES_NOT_KNOW
from envs.consultation.withholding import without_diagnosis
from envs.core import Message
from envs.core.prompts import Prompts

BUDGETS = range(2, 11)
"""With `env.max_turns=-1`, a training episode draws its turn budget from this range."""

Fault = Literal["malformed", "not_one_question", "repeated_question"]

_VARIABLES = {
    "doctor": {"budget", "wants_recommendation", "tests"},
    "patient": {"complaint", "facts", "does_not_know"},
    "judge": {"subject"},
    "turn": {"heard", "fault", "turns_left"},
    "results": {"tests", "missing"},
}


class Wording:
    def __init__(self, replacements: Path | None = None, tests: bool = False) -> None:
        """With `tests`, the doctor is told that it may order examinations and tests."""
        self._prompts = Prompts(Path(__file__).parent / "prompts", _VARIABLES, replacements)
        self._render, self.tests = lru_cache(maxsize=4096)(self._prompts.render), tests

    def doctor_briefing(self, case: ConsultationCase, budget: int) -> str:
        wanted = bool(case.ground_truth.recommendation)
        return self._render("doctor", budget=budget, wants_recommendation=wanted, tests=self.tests)

    def patient_briefing(self, case: ConsultationCase) -> str:
        return self._render("patient", complaint=case.complaint, facts=case.facts, does_not_know=DOES_NOT_KNOW)

    def judge_briefing(self, subject: str) -> str:
        return self._render("judge", subject=subject)

    def turn(self, heard: str, turns_left: int, fault: Fault | None = None) -> str:
        return self._render("turn", heard=heard, fault=fault, turns_left=turns_left)

    def results(
        self, case: ConsultationCase, named: Iterable[tuple[str, RecordEntry | None]], missing: str, withhold: bool
    ) -> str:
        """Return what the doctor is told of the tests that it named. With `withhold`, no result has the diagnosis."""
        tests = []
        for name, entry in named:
            findings = entry.findings if entry else ()
            if withhold:
                findings = tuple(without_diagnosis(each, case.ground_truth.diagnosis, name) for each in findings)
            absent = not findings and is_absent(name, case.record)
            tests.append({"name": name, "findings": findings, "specific": is_specific(name), "absent": absent})
        return self._prompts.render("results", tests=tests, missing=missing)

    def opening(self, case: ConsultationCase, budget: int) -> list[Message]:
        system, request = self.doctor_briefing(case, budget), self.turn(case.complaint, budget)
        return [Message("system", system), Message("user", request)]
