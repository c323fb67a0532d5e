"""Parse and write the doctor's replies, and find the symptom or disease that one names."""

import re
from dataclasses import dataclass
from functools import lru_cache

from envs.core import Reply, read_fields, read_name
from envs.symptoms.case import SEPARATOR
from rewards.answers import without_explanation
from rewards.words import name_key, name_words

_LABELS = {"question": "question", "diagnosis": "(?<!differential )diagnosis"}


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
def read_move(reply: Reply, concluding: bool = False) -> Question | Diagnosis | None:
    """Return a reply's move, such as `Fever?` or `Diagnosis: Asthma`. When `concluding`, a statement is a diagnosis."""
    fields = read_fields(reply, _LABELS, in_prose=["diagnosis"])
    if fields["diagnosis"]:
        return None if fields["question"] else Diagnosis(" or ".join(map(without_explanation, fields["diagnosis"])))
    text = " ".join(map(without_explanation, fields["question"]) if fields["question"] else fields[""])
    if len(text) > 1 and text.endswith(("?", "？")):
        return Question(re.split(r"\n\n|\w{3}[.!]\s", text[:-1])[-1].strip())
    return Diagnosis(text) if concluding and text and not reply.cut and not fields["question"] else None


@lru_cache(maxsize=16)
def _index(names: str) -> tuple[dict[str, str], dict[frozenset[str], str | None]]:
    by_words: dict[frozenset[str], str | None] = {}
    for name in names.split(SEPARATOR):
        by_words[name_words(name)] = None if name_words(name) in by_words else name
    return {name_key(name): name for name in names.split(SEPARATOR)}, by_words | {frozenset(): None}


def disease_named(text: str, all_diseases: str) -> str | None:
    """Return the listed disease that the text names. A hedge, a denial or a longer name names none."""
    return _index(all_diseases)[0].get(name_key(text)) or read_name(Reply(text), all_diseases.split(SEPARATOR))


def symptom_named(text: str, all_symptoms: str) -> str | None:
    """Return the one listed symptom that a question is about, as in "Do you have a fever". A list names none."""
    by_key, by_words = _index(all_symptoms)
    return by_key.get(name_key(text)) or by_words.get(name_words(text))
