"""List edits that are known to be errors or harmless, for demonstrations and the audit. A labelled one is first.

The sample's notes are made of the facts and phrasings here, all synthetic and model-written. Each of their sentences
can be read back into what it states, so the truth of any edit can be checked. A real note's edits are made by
model-written rules. Those are crude: they teach the format, and no medicine.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from envs.selfplay.case import Edit, NoteCase


class Illness(NamedTuple):
    """One illness's values. None fits another illness, so a note is right if all its values are of one."""

    symptom: str
    finding: str
    diagnosis: str
    pharmacotherapy: str
    management: str


ILLNESSES = (
    Illness("wheezing", "airflow obstruction", "asthma", "albuterol", "pulmonology"),
    Illness("constant thirst", "high glucose", "diabetes", "metformin", "endocrinology"),
    Illness("seizures", "cortical spikes", "epilepsy", "levetiracetam", "neurology"),
    Illness("toe swelling", "urate crystals", "gout", "colchicine", "rheumatology"),
    Illness("chest pain", "coronary stenosis", "angina", "nitroglycerin", "cardiology"),
    Illness("heartburn", "esophageal erosions", "reflux", "omeprazole", "gastroenterology"),
)
# The sample's errors. These fit none of the illnesses, so a small model can learn to spot them. A value of another
# illness is an error too, which an injector is free to find.
MISFITS = {
    "finding": ("gallstones", "blast cells", "a fracture", "a tapeworm"),
    "diagnosis": ("malaria", "appendicitis", "glaucoma", "psoriasis"),
    "pharmacotherapy": ("penicillin", "ivermectin", "cisplatin", "levothyroxine"),
    "management": ("obstetrics", "audiology", "orthodontics", "neonatology"),
}
# In the order of a note. `{who}` is the patient in the first sentence, and a pronoun after it.
PHRASINGS = {
    "symptom": ("A {who} presents with {value}.", "A {who} attends with {value}.", "A {who} comes in with {value}."),
    "onset": ("It began {value} ago.", "It started {value} ago.", "It appeared {value} ago."),
    "habit": ("{who} does not {value}.", "{who} does not ever {value}.", "{who} will not {value}."),
    "finding": ("Workup shows {value}.", "Workup reveals {value}.", "Evaluation shows {value}."),
    "diagnosis": ("The diagnosis is {value}.", "The impression is {value}.", "The final diagnosis is {value}."),
    "pharmacotherapy": ("{who} is started on {value}.", "{who} is given {value}.", "{who} is prescribed {value}."),
    "management": ("{who} is referred to {value}.", "{who} is sent to {value}.", "{who} is directed to {value}."),
}
BACKGROUND = {
    "onset": tuple(f"{count} {unit}" for unit in ("days", "weeks") for count in ("two", "three", "four", "five")),
    "habit": ("smoke", "vape", "drink alcohol", "use cannabis"),
}
_VALUES = BACKGROUND | {
    topic: (*(getattr(illness, topic) for illness in ILLNESSES), *MISFITS.get(topic, ())) for topic in Illness._fields
}
_PATTERNS = [
    (
        topic,
        phrasing,
        re.compile(
            re.escape(phrasing)
            .replace(r"\{who\}", r"(?P<who>\d\d-year-old (?:wo)?man)" if topic == "symptom" else "(?P<who>He|She)")
            .replace(r"\{value\}", f"(?P<value>{'|'.join(_VALUES[topic])})")
        ),
    )
    for topic, phrasings in PHRASINGS.items()
    for phrasing in phrasings
]


_OPPOSITES = {
    "increased": "decreased",
    "elevated": "reduced",
    "positive": "negative",
    "normal": "abnormal",
    "high": "low",
    "acute": "chronic",
    "present": "absent",
    "started": "stopped",
    "hypertension": "hypotension",
    "tachycardia": "bradycardia",
    "mg": "g",
}
_SYNONYMS = {
    "shows": "reveals",
    "show": "reveal",
    "showed": "revealed",
    "comes to": "presents to",
    "because of": "owing to",
    "physician": "doctor",
    "examination": "exam",
    "medications": "medicines",
    "denies": "does not report",
    "started": "commenced",
    "was given": "received",
    "is given": "receives",
    "is brought": "is taken",
    "has a history": "has a past history",
    "presents with": "comes in with",
    "reports": "describes",
    "appears": "looks",
    "approximately": "about",
    "within normal limits": "within the normal range",
}


@dataclass(frozen=True)
class Statement:
    topic: str
    phrasing: str
    value: str
    who: str = ""

    def __str__(self) -> str:
        return self.phrasing.format(who=self.who, value=self.value)

    def reworded(self) -> Iterator["Statement"]:
        return (replace(self, phrasing=other) for other in PHRASINGS[self.topic] if other != self.phrasing)

    def falsified(self) -> Iterator["Statement"]:
        return (replace(self, value=other) for other in MISFITS.get(self.topic, ()))


@lru_cache(maxsize=8192)
def _statement(sentence: str) -> Statement | None:
    for topic, phrasing, pattern in _PATTERNS:
        if found := pattern.fullmatch(sentence):
            return Statement(topic, phrasing, **found.groupdict())
    return None


def read_statements(sentences: Sequence[str]) -> list[Statement] | None:
    """Parse a note into statements. Return None unless it is in the sample's language, with one sentence a topic."""
    statements = [statement for statement in map(_statement, sentences) if statement]
    whole = len(statements) == len(sentences) and [each.topic for each in statements] == list(PHRASINGS)
    return statements if whole else None


def is_sound(statements: Sequence[Statement]) -> bool:
    """Return whether the statements describe one illness and a patient of one sex."""
    told = Illness(**{each.topic: each.value for each in statements if each.topic in Illness._fields})
    return told in ILLNESSES and len({each.who.endswith(("woman", "She")) for each in statements if each.who}) == 1


@lru_cache(maxsize=1024)
def errors(case: NoteCase) -> list[Edit]:
    rules = _OPPOSITES | {second: first for first, second in _OPPOSITES.items()}
    return _edits(case, case.error, Statement.falsified, rules)


@lru_cache(maxsize=1024)
def rewordings(case: NoteCase) -> list[Edit]:
    return _edits(case, case.rewording, Statement.reworded, _SYNONYMS)


def _edits(
    case: NoteCase,
    labelled: Edit | None,
    variants: Callable[[Statement], Iterator[Statement]],
    rules: Mapping[str, str],
) -> list[Edit]:
    note = case.clean or ()
    if statements := read_statements(note):
        made = [Edit(sentence=number, text=str(new)) for number, old in enumerate(statements) for new in variants(old)]
    else:
        made = list(_replacements(note, rules))
    return list(dict.fromkeys([labelled, *made] if labelled else made))


def _replacements(note: Sequence[str], rules: Mapping[str, str]) -> Iterator[Edit]:
    pattern = re.compile(rf"\b(?:{'|'.join(rules)})\b")
    for number, sentence in enumerate(note):
        if found := pattern.search(sentence):
            yield Edit(sentence=number, text=sentence[: found.start()] + rules[found[0]] + sentence[found.end() :])
