"""Parse and write the doctor's replies, and find the symptom or disease that one names."""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache

from envs.core.tags import without_markdown
from envs.symptoms.case import SEPARATOR
from rewards.words import content_words

_ANSWER_BLOCK = re.compile(r"<answer>([^<]*)</answer>")
_LABEL = re.compile(r"(question|diagnosis) ?:", re.IGNORECASE)


@dataclass(frozen=True)
class Question:
    text: str

    def __str__(self) -> str:
        return f"{self.text}?"


@dataclass(frozen=True)
class Diagnosis:
    text: str

    def __str__(self) -> str:
        return f"Diagnosis: {self.text}"


@lru_cache(maxsize=4096)
def parse(reply: str) -> Question | Diagnosis | None:
    """Return the move in a reply without its reasoning, `Fever?` or `Diagnosis: Asthma`, or None if it is neither."""
    text = reply.strip()
    if block := _ANSWER_BLOCK.fullmatch(text):
        text = block[1]
    before, *labelled = (part.strip() for part in _LABEL.split(unicodedata.normalize("NFKC", without_markdown(text))))
    if labelled and (before or len(labelled) > 2):
        return None
    label, text = labelled or ("question", before)
    if label.lower() == "diagnosis":
        return Diagnosis(text) if text else None
    return Question(text[:-1].strip()) if len(text) > 1 and text.endswith("?") else None


def spelling(name: str) -> str:
    """Return a name without what does not tell names apart: case, spacing and punctuation."""
    return "".join(
        each for each in unicodedata.normalize("NFKC", name).casefold() if unicodedata.category(each)[0] in "LMN"
    )


@lru_cache(maxsize=16)
def _index(names: str) -> tuple[dict[str, str], dict[frozenset[str], str | None]]:
    by_words: dict[frozenset[str], str | None] = {}
    for name in names.split(SEPARATOR):
        by_words[content_words(name)] = None if content_words(name) in by_words else name
    return {spelling(name): name for name in names.split(SEPARATOR)}, by_words | {frozenset(): None}


def disease_named(text: str, all_diseases: str) -> str | None:
    """Return the listed disease that the text spells, and nothing more. A hedge or a denial names none."""
    return _index(all_diseases)[0].get(spelling(text))


def symptom_named(text: str, all_symptoms: str) -> str | None:
    """Return the one listed symptom that a question is about, as in "Do you have a fever". A list names none."""
    by_spelling, by_words = _index(all_symptoms)
    return by_spelling.get(spelling(text)) or by_words.get(content_words(text))
