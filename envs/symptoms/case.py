"""The symptoms case: what the patient brings up, what must be asked for, and the disease."""

from typing import Literal

from pydantic import BaseModel

from envs.core.case import Case, Text

Answer = Literal["yes", "no", "unknown"]
SEPARATOR = "; "


class Symptom(BaseModel, frozen=True):
    name: Text
    answer: Answer


class SymptomCase(Case):
    explicit: tuple[Symptom, ...]
    """The patient brings these up unasked. Together they are the complaint."""
    implicit: tuple[Symptom, ...]
    """The patient tells each of these only when asked about it."""
    ground_truth: Text
    all_diseases: str
    """The data set's diseases, joined by `SEPARATOR`. As one text, the list takes little memory in every row."""
    all_symptoms: str

    @property
    def record(self) -> tuple[Symptom, ...]:
        return self.explicit + self.implicit

    def answer_to(self, symptom: str | None) -> Answer:
        """Return what the patient says when asked about a symptom. None is a question that names no listed one."""
        answers: dict[str | None, Answer] = {each.name: each.answer for each in self.implicit}
        return answers.get(symptom, "unknown")
