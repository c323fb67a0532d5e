"""List edits that are known to be errors or harmless, for demonstrations and the audit. A labelled one is first.

For a real note the others are made by model-written rules. Those are crude: they teach the format, and no medicine.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache

from envs.selfplay import sample_language
from envs.selfplay.case import NoteCase
from envs.selfplay.notes import Edit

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


@lru_cache(maxsize=1024)
def errors(case: NoteCase) -> list[Edit]:
    rules = _OPPOSITES | {second: first for first, second in _OPPOSITES.items()}
    return _edits(case, case.error, sample_language.Statement.falsified, rules)


@lru_cache(maxsize=1024)
def rewordings(case: NoteCase) -> list[Edit]:
    return _edits(case, case.rewording, sample_language.Statement.reworded, _SYNONYMS)


def _edits(
    case: NoteCase,
    labelled: Edit | None,
    variants: Callable[[sample_language.Statement], Iterator[sample_language.Statement]],
    rules: Mapping[str, str],
) -> list[Edit]:
    note = case.clean or ()
    if statements := sample_language.read(note):
        made = [Edit(sentence=number, text=str(new)) for number, old in enumerate(statements) for new in variants(old)]
    else:
        made = list(_replacements(note, rules))
    return list(dict.fromkeys([labelled, *made] if labelled else made))


def _replacements(note: Sequence[str], rules: Mapping[str, str]) -> Iterator[Edit]:
    pattern = re.compile(rf"\b(?:{'|'.join(rules)})\b")
    for number, sentence in enumerate(note):
        if found := pattern.search(sentence):
            yield Edit(sentence=number, text=sentence[: found.start()] + rules[found[0]] + sentence[found.end() :])
