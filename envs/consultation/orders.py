"""Find the examinations and tests that a doctor orders in the case's record. No model writes a result."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from envs.consultation.case import Finding
from envs.consultation.lexicon import GENERAL, KNOWN, METHODS, ORGANS, PARTS, TECHNIQUE, name_words, specimens
from rewards.sets import jaccard

_MAX_OTHER_WORDS = 2
_SEPARATOR = re.compile(r"[,;\n，；、&]|\band\b", re.IGNORECASE)


@dataclass(frozen=True)
class RecordEntry:
    """An entry is what one order can fetch: a test or an examination, with all the findings under its heading."""

    name: str
    findings: tuple[Finding, ...]
    words: frozenset[str]
    context: frozenset[str]
    """The words of its name and of the headings above it."""


@lru_cache(maxsize=1024)
def entries(record: tuple[Finding, ...]) -> tuple[RecordEntry, ...]:
    """Return what can be ordered: each heading that names a test, or for a finding with none, its general heading."""
    under: dict[tuple[str, ...], list[Finding]] = defaultdict(list)
    for finding in record:
        trails = [finding.headings[:depth] for depth in range(1, len(finding.headings) + 1)]
        for trail in [each for each in trails if name_words(each[-1]) - GENERAL] or trails[:1]:
            under[trail].append(finding)
    return tuple(
        RecordEntry(
            trail[-1],
            tuple(findings),
            (own := name_words(trail[-1])) - GENERAL - TECHNIQUE or own,
            frozenset().union(*map(name_words, trail)),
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


def tests_named(order: str, record: tuple[Finding, ...]) -> Iterator[tuple[str, RecordEntry | None]]:
    """Yield each test that an order names, with its entry in the record or None. Each is to be paid for."""
    known: dict[str, RecordEntry] = {}
    for entry in entries(record):  # A record may have a name under several headings.
        earlier = known[entry.name.casefold()].findings if entry.name.casefold() in known else ()
        known[entry.name.casefold()] = replace(entry, findings=tuple(dict.fromkeys((*earlier, *entry.findings))))
    # A test's own name may have a comma or an "and" in it.
    for name in [order.rstrip(".")] if order.casefold().rstrip(".") in known else _names(order):
        named = known.get(name.casefold()) or _best_entry(name, record)
        parts = PARTS.get(name_words(name) - GENERAL, frozenset())
        in_blood = (each for each in entries(record) if each.words & parts and not specimens(each.context))
        found = [*filter(None, [named]), *in_blood]
        findings = tuple(dict.fromkeys(finding for each in found for finding in each.findings))
        yield name, replace(found[0], findings=findings) if found else None


def _names(order: str) -> list[str]:
    """Split an order into tests. "CT abdomen and pelvis" and "MRI with and without contrast" are one each."""
    names: list[list[str]] = []
    for name in filter(None, (piece.strip().rstrip(".") for piece in _SEPARATOR.split(order))):
        if names and name_words(names[-1][0]) & METHODS and name_words(name) <= ORGANS | TECHNIQUE:
            names[-1].append(name)
        else:
            names.append([name])
    return list(map(" and ".join, names))


def is_specific(name: str) -> bool:
    return bool(name_words(name) - GENERAL)


def is_absent(name: str, record: tuple[Finding, ...]) -> bool:
    """Return whether a test is a known one, of which the record has no trace: no word, panel or part of a panel."""
    asked = name_words(name) - GENERAL - TECHNIQUE
    related = asked.union(*(panel | parts for panel, parts in PARTS.items() if asked & (panel | parts)))
    texts = (text for finding in record for text in (*finding.headings, finding.result))
    # A result under "Imaging" alone may be that of any scan.
    all_named = all(any(map(is_specific, finding.headings)) for finding in record)
    return bool(asked) and asked <= KNOWN and all_named and not any(related & name_words(text) for text in texts)


def _best_entry(name: str, record: tuple[Finding, ...]) -> RecordEntry | None:
    asked = name_words(name) - GENERAL - TECHNIQUE or name_words(name)

    wanted = specimens(asked)
    in_blood = "blood" in name_words(name) and not wanted

    def fits(entry: RecordEntry) -> bool:
        others = asked - entry.context
        if asked <= ORGANS and entry.words & METHODS:  # An examination is no scan.
            return False
        if (in_blood and specimens(entry.context)) or (wanted and not wanted & specimens(entry.context)):
            return False
        if asked & ORGANS and entry.context & ORGANS and not asked & entry.context & ORGANS:
            return False
        is_named = entry.words <= asked and len(others) <= _MAX_OTHER_WORDS and not others & METHODS
        return bool(asked & entry.words) and (is_named or not others)

    def likeness(entry: RecordEntry) -> tuple[int, float, int]:
        return len(asked & entry.context), jaccard(asked, entry.words), len(entry.findings)

    return max(filter(fits, entries(record)), key=likeness, default=None)
