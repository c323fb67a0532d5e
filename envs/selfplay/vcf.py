"""Filter the injector's edits before the assessor sees them. VCF stands for verifiable curriculum filtering."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import Field, model_validator

from envs.core.env import Settings
from envs.core.errors import UserError
from envs.core.user_code import load
from rewards.edit_size import EditSize, edit_size, words

_COUNTED_EDITS = 30
_MARKUP = re.compile(r"<\||</?[A-Za-z_]{2,20}>|\[/?INST\]")
# The data builders filter their demonstrations too, and read no config. So the filter's numbers stand here.
_PRESETS = {
    "published": {"min_jaccard": 0.85, "max_jaccard": 0.99, "max_word_edits": 6},
    "lenient": {"min_jaccard": 0.85, "max_jaccard": 1.0, "max_word_edits": 12},
}


class FilterSettings(Settings):
    preset: Literal["published", "lenient"] = "published"
    min_jaccard: float = Field(ge=0, le=1)
    max_jaccard: float = Field(ge=0, le=1)
    max_word_edits: int = Field(ge=1)
    max_chars: int = Field(default=20_000, ge=1)
    reserved_words: tuple[str, ...] = ("correct", "incorrect", "assessor", "referee", "verdict")
    filters: tuple[str, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, given: dict[str, object]) -> dict[str, object]:
        chosen = {name: value for name, value in given.items() if value is not None}
        if isinstance(chosen.get("filters"), str):
            chosen["filters"] = [chosen["filters"]]
        return _PRESETS.get(str(chosen.get("preset")), _PRESETS["published"]) | chosen

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_jaccard > self.max_jaccard:
            raise ValueError(f"min_jaccard={self.min_jaccard} is above max_jaccard={self.max_jaccard}")
        return self


@dataclass(frozen=True)
class Result:
    reason: str | None
    """The reason why the edit is rejected, or None if it passes."""
    jaccard: float | None = None
    word_edits: int | None = None
    sentences_changed: int | None = None

    @property
    def is_single_error(self) -> bool:
        return bool(self.word_edits) and self.sentences_changed == 1


class Filter:
    def __init__(self, settings: FilterSettings | None = None) -> None:
        self._settings = settings or FilterSettings.model_validate({})
        self._reserved = frozenset(word.lower() for word in self._settings.reserved_words)
        self._own = {name: _users_filter(name) for name in self._settings.filters}

    def check(self, original: str, edited: str) -> Result:
        """Check an edited note against the original. The first check that fails gives the reason for rejection."""
        if max(len(original), len(edited)) > self._settings.max_chars:
            return Result("too_long")
        if not edited.strip():
            return Result("empty_generated")
        size = edit_size(original, edited, max(_COUNTED_EDITS, self._settings.max_word_edits))
        reason = self._by_size(size) or self._by_content(original, edited, size)
        return Result(reason, size.jaccard, size.word_edits, size.sentences_changed)

    def _by_size(self, size: EditSize) -> str | None:
        if not size.word_edits:
            return "no_word_change"
        if size.jaccard < self._settings.min_jaccard:
            return "low_jaccard"
        if size.jaccard > self._settings.max_jaccard and not size.hidden_from_sets:
            return "too_similar"
        if size.word_edits > self._settings.max_word_edits:
            return "too_many_edits"
        return "multiple_sentences_changed" if size.sentences_changed > 1 else None

    def _by_content(self, original: str, edited: str, size: EditSize) -> str | None:
        if size.new_words & self._reserved or len(_MARKUP.findall(edited)) > len(_MARKUP.findall(original)):
            return "addresses_reader"
        for name, own in self._own.items():
            reason = own(original, edited)
            if reason is not None and not (isinstance(reason, str) and reason):
                raise TypeError(f"the filter {name} must return a reason as text, or None, and gave {reason!r:.40}")
            if reason:
                return reason
        return None

    def is_too_long(self, note: str) -> bool:
        return len(note) > self._settings.max_chars

    def bars_one_word_edits(self, note: str) -> bool:
        """Return whether the note has so many distinct words that replacing one leaves it too similar to pass."""
        distinct = len(words(note))
        return (distinct - 1) / (distinct + 1) > self._settings.max_jaccard


def _users_filter(name: str) -> Callable[[str, str], object]:
    found = load(name, "env.vcf.filters")
    if not callable(found):
        where, _, function = name.rpartition(":")
        raise UserError(f"env.vcf.filters: {where} has no function called {function}.")
    return found
