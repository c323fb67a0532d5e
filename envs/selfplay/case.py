"""The self-play case: a clinical note as numbered sentences, its labels, and edits to it."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from envs.core.case import Case
from rewards.edit_size import split_sentences

_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-")
)
# Only marks in pairs. Others mean something: HLA-B*57, a flagged "5.9*", and "___" for a name that was removed.
_EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3}|_{1,2}|`)(?=\S)([^*_`]{1,400})(?<=\S)\1(?![\w*])")


def normalise(text: str) -> str:
    """Normalise spaces, typography and emphasis, so that formatting cannot tell the assessor who wrote a sentence."""
    text = " ".join(text.split())
    if not text.isprintable():
        text = "".join(filter(str.isprintable, text))
    if not text.isascii():
        # Not NFKC, which would turn ten to the ninth into 109.
        text = unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY)
    while (plain := _EMPHASIS.sub(r"\2", text)) != text:
        text = plain
    return " ".join(text.split())


Sentence = Annotated[str, AfterValidator(normalise)]


class Edit(BaseModel, frozen=True):
    sentence: int = Field(ge=0)
    text: Sentence

    def applied_to(self, sentences: Sequence[str]) -> tuple[str, ...]:
        return (*sentences[: self.sentence], self.text, *sentences[self.sentence + 1 :])


def as_text(sentences: Sequence[str]) -> str:
    return "\n".join(sentences)


def numbered(sentences: Sequence[str]) -> str:
    return "\n".join(f"{number}: {sentence}" for number, sentence in enumerate(sentences))


def sentences_of(note: str) -> tuple[str, ...]:
    return tuple(filter(None, map(normalise, split_sentences(note))))


class Label(BaseModel, frozen=True):
    has_error: bool
    sentence: int | None = Field(default=None, ge=0)
    """The number of the wrong sentence, where it is known."""
    correction: Sentence = ""


class NoteCase(Case):
    sentences: tuple[Sentence, ...]
    ground_truth: Label
    labelled: bool = True
    """False for a note without a label, which is taken as correct."""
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
