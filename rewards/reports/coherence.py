"""Check that a reply's thinking supports its report, without being a copy of it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations

from rewards.reports.reading import NO_FINDING, Entity, Reading
from rewards.sets import jaccard

_SENTENCE_END = re.compile(r"(?<=[.!?;\n])(?!\d)")
_WORD = re.compile(r"[^\W\d_]+")
_SHORT_RUN, _LONG_RUN = 3, 6
_ACUTE = ("Edema", "Consolidation", "Pneumonia", "Pneumothorax", "Pleural Effusion")
"""A normal impression conflicts with these. Radiologists do call a chest normal beside a scar or an old fracture."""

_Words = tuple[str, ...]


def _words(text: str) -> _Words:
    return tuple(_WORD.findall(text.casefold()))


def _runs(words: _Words, length: int) -> list[_Words]:
    return [words[start : start + length] for start in range(len(words) - length + 1)]


def without_copies(thinking: str, sections: Sequence[str]) -> str:
    """Return the thinking without the sentences that copy the report's sections.

    A copy has no word of its own, or six of the report's in their order, or is over half runs of three of them.
    """
    report = _words(" ".join(sections))
    known, short, long = set(report), set(_runs(report, _SHORT_RUN)), set(_runs(report, _LONG_RUN))

    def copied(words: _Words) -> bool:
        starts = (start for start, run in enumerate(_runs(words, _SHORT_RUN)) if run in short)
        covered = {start + step for start in starts for step in range(_SHORT_RUN)}
        borrowed = tuple(word for word in words if word in known)
        return borrowed == words or 2 * len(covered) > len(words) or not long.isdisjoint(_runs(borrowed, _LONG_RUN))

    return "".join(each for each in _SENTENCE_END.split(thinking) if (words := _words(each)) and not copied(words))


def labels_conflict(findings: Reading, thinking: Reading, impression: Reading) -> bool:
    """Return whether one section asserts a pathology that another denies, or a normal impression omits an acute one."""
    stated = {pair for section in (findings, thinking, impression) for pair in section.labels.items()}
    if NO_FINDING in impression.positives and any((name, "present") in stated for name in _ACUTE):
        return True
    return any((name, "absent") in stated for name, status in stated if status == "present" and name != NO_FINDING)


def entities_conflict(sections: Sequence[Sequence[Entity]]) -> bool:
    """Return whether an observation is both asserted and denied, or changes sides between sections."""
    observed = {each for section in sections for each in section if each.kind.startswith("observation")}
    denied = [each for each in observed if each.status == "absent"]
    # "No large effusion" leaves room for a small one.
    qualified = {to.lower() for each in denied for how, to in each.relations if how == "modify"}
    asserted = defaultdict(list)
    for each in observed:
        if each.status == "present" and each.tokens.lower() not in qualified:
            asserted[each.tokens.lower()].append(set(each.relations))
    if any(set(each.relations) <= places for each in denied for places in asserted[each.tokens.lower()]):
        return True
    pairs = combinations(map(_sides, sections), 2)
    return any(one[name].isdisjoint(other[name]) for one, other in pairs for name in one.keys() & other.keys())


def _sides(section: Iterable[Entity]) -> dict[str, set[str]]:
    found = defaultdict(set)
    for each in section:
        for _, place in each.relations if each.status == "present" else ():
            if place.lower() in ("left", "right"):
                found[each.tokens.lower()].add(place.lower())
    return found


def overlap(thinking: Iterable[Entity], report: Iterable[Entity]) -> float:
    """Return the Jaccard index of the thinking's and the report's entities, each with its status."""
    ours, theirs = ({(each.tokens.lower(), each.status) for each in side} for side in (thinking, report))
    return jaccard(ours, theirs) if ours and theirs else 0.0
