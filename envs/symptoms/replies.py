"""Parse and write the doctor's replies, and find the symptom or disease that one names."""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache

from envs.core import Reply
from envs.core.tags import finished_text, without_markdown
from envs.symptoms.case import SEPARATOR
from rewards.names import name_key, name_words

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


def move_of(reply: Reply) -> Question | Diagnosis | None:
    """Return a reply's move. One that the token limit cut short is none: "hepatitis" may have been "hepatitis B"."""
    return parse(reply.text) if finished_text(reply) == reply.text else None


@lru_cache(maxsize=16)
def _index(names: str) -> tuple[dict[str, str], dict[frozenset[str], str | None]]:
    by_words: dict[frozenset[str], str | None] = {}
    for name in names.split(SEPARATOR):
        by_words[name_words(name)] = None if name_words(name) in by_words else name
    return {name_key(name): name for name in names.split(SEPARATOR)}, by_words | {frozenset(): None}


def disease_named(text: str, all_diseases: str) -> str | None:
    """Return the listed disease that the text spells, and nothing more. A hedge or a denial names none."""
    return _index(all_diseases)[0].get(name_key(text))


def symptom_named(text: str, all_symptoms: str) -> str | None:
    """Return the one listed symptom that a question is about, as in "Do you have a fever". A list names none."""
    by_key, by_words = _index(all_symptoms)
    return by_key.get(name_key(text)) or by_words.get(name_words(text))
