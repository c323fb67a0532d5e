"""A self-play case is a clinical note with its labels."""

from typing import Self

from pydantic import BaseModel, Field, model_validator

from envs.core.case import Case
from envs.selfplay.notes import Edit, Sentence


class Label(BaseModel, frozen=True):
    has_error: bool
    sentence: int | None = Field(default=None, ge=0)
    """The number of the wrong sentence, where it is known."""
    correction: Sentence = ""


class NoteCase(Case):
    sentences: tuple[Sentence, ...]
    ground_truth: Label
    labelled: bool = True
    """This is false for a note without a label, which is taken as correct."""
    rewording: Edit | None = None
    """An edit of this note that is labelled harmless, if there is one."""

    @model_validator(mode="after")
    def _numbers_exist(self) -> Self:
        if not any(self.sentences):
            raise ValueError("the note is empty")
        for number in (self.ground_truth.sentence, self.rewording.sentence if self.rewording else None):
            if number is not None and number >= len(self.sentences):
                raise ValueError(f"there is no sentence {number}: they are numbered 0 to {len(self.sentences) - 1}")
        return self

    @property
    def error(self) -> Edit | None:
        """Return the labelled error as an edit to the clean note, if its sentence and correction are known."""
        truth = self.ground_truth
        if truth.has_error and truth.sentence is not None and truth.correction:
            return Edit(sentence=truth.sentence, text=self.sentences[truth.sentence])
        return None

    @property
    def clean(self) -> tuple[str, ...] | None:
        """Return the note without its error, which the injector edits. Return None if no correction is known."""
        if error := self.error:
            return Edit(sentence=error.sentence, text=self.ground_truth.correction).applied_to(self.sentences)
        return None if self.ground_truth.has_error else self.sentences
