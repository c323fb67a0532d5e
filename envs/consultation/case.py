"""A consultation's data."""

from pydantic import BaseModel, ConfigDict, Field

from envs.core.case import Case, Text
from rewards.words import content_words


class Fact(BaseModel):
    """Something that the patient knows, and tells when asked."""

    model_config = ConfigDict(frozen=True)

    text: Text
    cue: str = ""
    """What it is about, where the text does not say: the question behind a bare "No", for example."""

    def __str__(self) -> str:
        return f"{self.cue} {self.text}".strip()

    @property
    def words(self) -> frozenset[str]:
        return content_words(str(self))


class Reference(BaseModel):
    model_config = ConfigDict(frozen=True)

    diagnosis: Text
    recommendation: str = ""


class ConsultationCase(Case):
    complaint: Text
    facts: tuple[Fact, ...] = Field(min_length=1)
    ground_truth: Reference
    named: bool
    """Whether the reference diagnosis is a disease's name. Only then can accuracy be told from words."""
