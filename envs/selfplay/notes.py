"""Represent a note as numbered sentences, and apply edits to it."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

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
