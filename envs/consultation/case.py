"""The consultation case: a complaint, the facts that the patient knows, and the reference answer."""

from pydantic import BaseModel, Field

from envs.core.case import Case, Text
from rewards.words import content_words


class Fact(BaseModel, frozen=True):
    """Something that the patient knows, and tells when asked."""

    text: Text
    cue: str = ""
    """The fact's topic, where its text does not say: the question behind a bare "No", for example."""
    from_record: bool = False
    """True of an examination's or a test's result, which the patient does not know if tests can be ordered."""

    def __str__(self) -> str:
        return f"{self.cue} {self.text}".strip()

    @property
    def words(self) -> frozenset[str]:
        return content_words(str(self))


class Finding(BaseModel, frozen=True):
    """One result in the case's record, which the doctor gets by ordering its examination or test."""

    headings: tuple[Text, ...] = Field(min_length=1)
    """The finding's headings, from the widest to its own: Complete blood count, then Hemoglobin."""
    result: Text

    def __str__(self) -> str:
        return f"{', '.join(self.headings)}: {self.result}"


class Reference(BaseModel, frozen=True):
    diagnosis: Text
    recommendation: str = ""


class ConsultationCase(Case):
    complaint: Text
    facts: tuple[Fact, ...] = Field(min_length=1)
    ground_truth: Reference
    named: bool
    """True if the reference diagnosis is a disease's name. Only then can word matching measure accuracy."""
    record: tuple[Finding, ...] = ()

    def without_results(self) -> "ConsultationCase":
        """Return the case with only the facts that its patient knows, where results must be ordered."""
        return self.model_copy(update={"facts": tuple(fact for fact in self.facts if not fact.from_record)})
