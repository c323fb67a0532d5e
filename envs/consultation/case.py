"""A consultation case has a complaint, the facts that the patient knows, and the reference answer."""

from pydantic import BaseModel, Field

from envs.core.case import Case, Text
from rewards.words import content_words


class Fact(BaseModel, frozen=True):
    """A fact is something that the patient knows, and tells when asked."""

    text: Text
    cue: str = ""
    """The fact's topic, where its text does not say: the question behind a bare "No", for example."""

    def __str__(self) -> str:
        return f"{self.cue} {self.text}".strip()

    @property
    def words(self) -> frozenset[str]:
        return content_words(str(self))


class Reference(BaseModel, frozen=True):
    diagnosis: Text
    recommendation: str = ""


class ConsultationCase(Case):
    complaint: Text
    facts: tuple[Fact, ...] = Field(min_length=1)
    ground_truth: Reference
    named: bool
    """This is true if the reference diagnosis is a disease's name. Only then can word matching measure accuracy."""
