"""Find the examinations and tests that a doctor orders in the case's record. No model writes a result."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from envs.consultation.case import Finding
from rewards.sets import jaccard
from rewards.words import content_words

# These words name no test by themselves. An order of "all blood tests" would fetch a whole section for one fee.
_GENERAL = content_words(
    "additional basic blood check comment exam examination finding full imaging investigation lab laboratory level "
    "order other panel perform physical profile result routine scan serum special study test testing value work workup"
)
_OTHER_SPELLINGS = {
    "xray": r"x[- ]?rays?|radiograph\w*",
    "chest xray": r"cxr",
    "ct": r"computed tomography",
    "mri": r"magnetic resonance(?: imaging)?",
    "ultrasound": r"ultrasono\w+|sonogra\w+",
    "ecg": r"ekg|electrocardiogra\w+",
    "echo": r"echocardiogra\w+",
    "emg": r"electromyogra\w+",
    "eeg": r"electroencephalogra\w+",
    "cbc": r"(?:complete|full) blood (?:cell )?count|fbc",
    "wbc": r"white (?:blood )?cells?(?: count)?|leukocyte count",
    "esr": r"(?:erythrocyte )?sedimentation rate",
    "crp": r"c[- ]reactive protein",
    "tsh": r"thyroid[- ]stimulating hormone",
    "liver function": r"lfts?",
    "thyroid function": r"tfts?",
    "chest function": r"pfts?",
    "bmp": r"basic metabolic|chem-?7|chemistry|chemistries",
    "cmp": r"(?:comprehensive|complete) metabolic",
    "abg": r"(?:arterial )?blood gas(?:es)?",
    "urinalysis": r"urine (?:analysis|tests?|dipstick|studies)",
    "kidney": r"renal",
    "chest": r"lungs?|pulmonary|respiratory|thorax|thoracic",
    "cardiac chest": r"cardiopulmonary",
    "head": r"brain",
    "vital signs": r"vitals",
    "abdomen": r"abdominal",
    "pelvis": r"pelvic",
    "neurological": r"neuro|neurologic",
    "cardiac": r"cardiovascular|heart",
    "skin": r"dermatologic(?:al)?",
}
_SPELLING = re.compile("|".join(rf"\b({pattern})\b" for pattern in _OTHER_SPELLINGS.values()), re.IGNORECASE)
_METHODS = frozenset(("xray", "ct", "mri", "ultrasound", "biopsy", "culture"))
"""An order by one of these methods is not answered by another test of the same organ."""
_ORGANS = frozenset(("abdomen", "cardiac", "chest", "head", "neck", "pelvis", "skin", "spine"))
_TECHNIQUE = content_words("ap contrast iv lateral pa view without")
_ELECTROLYTES, _KIDNEY = "sodium na potassium k chloride cl bicarbonate hco3 electrolytes", "creatinine bun urea"
_LIVER = "ast alt alp ggt bilirubin albumin aminotransferase phosphatase"
_PANELS = {
    "cbc": "hemoglobin hb hgb hematocrit hct wbc rbc platelets mcv corpuscular neutrophils lymphocytes eosinophils",
    "electrolytes": _ELECTROLYTES,
    "kidney function": _KIDNEY,
    "liver function": _LIVER,
    "liver enzymes": _LIVER,
    "bmp": f"{_ELECTROLYTES} {_KIDNEY} glucose calcium ca",
    "cmp": f"{_ELECTROLYTES} {_KIDNEY} {_LIVER} glucose calcium ca",
    "thyroid function": "tsh t3 t4 thyroxine",
    "abg": "ph pao2 paco2 po2 pco2",
    "coagulation": "pt ptt aptt inr prothrombin thromboplastin",
}
"""A record often lists a panel's parts without its name."""
_PARTS = {content_words(panel): content_words(parts) for panel, parts in _PANELS.items()}
_NOT_BLOOD = content_words("urinalysis urine csf fluid stool synovial")
_MAX_OTHER_WORDS = 2
_SEPARATOR = re.compile(r"[,;\n，；、&]|\band\b", re.IGNORECASE)


@dataclass(frozen=True)
class Entry:
    """An entry is what one order can fetch: a test or an examination, with all the findings under its heading."""

    name: str
    findings: tuple[Finding, ...]
    words: frozenset[str]
    context: frozenset[str]
    """The words of its name and of the headings above it."""


def _words(text: str) -> frozenset[str]:
    spellings = list(_OTHER_SPELLINGS)
    return content_words(_SPELLING.sub(lambda found: spellings[(found.lastindex or 1) - 1], text))


@lru_cache(maxsize=1024)
def entries(record: tuple[Finding, ...]) -> tuple[Entry, ...]:
    """Return what can be ordered: each heading that names a test, or for a finding with none, its general heading."""
    under: dict[tuple[str, ...], list[Finding]] = defaultdict(list)
    for finding in record:
        trails = [finding.headings[:depth] for depth in range(1, len(finding.headings) + 1)]
        for trail in [each for each in trails if _words(each[-1]) - _GENERAL] or trails[:1]:
            under[trail].append(finding)
    return tuple(
        Entry(
            trail[-1],
            tuple(findings),
            (own := _words(trail[-1])) - _GENERAL - _TECHNIQUE or own,
            _words(" ".join(trail)),
        )
        for trail, findings in under.items()
    )


def widest_names(record: tuple[Finding, ...]) -> list[str]:
    """Return the fewest names that fetch the whole record."""
    widest: dict[Finding, str] = {}
    for entry in entries(record):
        for finding in entry.findings:
            widest.setdefault(finding, entry.name)
    return list(dict.fromkeys(widest.values()))


def tests_named(order: str, record: tuple[Finding, ...]) -> Iterator[tuple[str, Entry | None]]:
    """Yield each test that an order names, with its entry in the record or None. Each is to be paid for."""
    known: dict[str, Entry] = {}
    for entry in entries(record):  # A record may have a name under several headings.
        earlier = known[entry.name.casefold()].findings if entry.name.casefold() in known else ()
        known[entry.name.casefold()] = replace(entry, findings=tuple(dict.fromkeys((*earlier, *entry.findings))))
    # A test's own name may have a comma or an "and" in it.
    for name in [order.rstrip(".")] if order.casefold().rstrip(".") in known else _names(order):
        named = known.get(name.casefold()) or _best_entry(name, record)
        parts = _PARTS.get(_words(name) - _GENERAL, frozenset())
        in_blood = (each for each in entries(record) if each.words & parts and not each.context & _NOT_BLOOD)
        found = [*filter(None, [named]), *in_blood]
        findings = tuple(dict.fromkeys(finding for each in found for finding in each.findings))
        yield name, replace(found[0], findings=findings) if found else None


def _names(order: str) -> list[str]:
    """Split an order into tests. "CT abdomen and pelvis" and "MRI with and without contrast" are one each."""
    names: list[list[str]] = []
    for name in filter(None, (piece.strip().rstrip(".") for piece in _SEPARATOR.split(order))):
        if names and _words(names[-1][0]) & _METHODS and _words(name) <= _ORGANS | _TECHNIQUE:
            names[-1].append(name)
        else:
            names.append([name])
    return list(map(" and ".join, names))


def is_specific(name: str) -> bool:
    return bool(_words(name) - _GENERAL)


def _best_entry(name: str, record: tuple[Finding, ...]) -> Entry | None:
    asked = _words(name) - _GENERAL - _TECHNIQUE or _words(name)

    def fits(entry: Entry) -> bool:
        others = asked - entry.context
        if asked & _ORGANS and entry.context & _ORGANS and not asked & entry.context & _ORGANS:
            return False
        is_named = entry.words <= asked and len(others) <= _MAX_OTHER_WORDS and not others & _METHODS
        return bool(asked & entry.words) and (is_named or not others)

    def likeness(entry: Entry) -> tuple[int, float, int]:
        return len(asked & entry.context), jaccard(asked, entry.words), len(entry.findings)

    return max(filter(fits, entries(record)), key=likeness, default=None)
