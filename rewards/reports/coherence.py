"""Whether the thinking bears the report out, without being a copy of it."""

import re
from collections.abc import Iterable, Sequence

from rewards.reports.reading import Entity, Reading

_SENTENCE_END = re.compile(r"(?<=[.!?;\n])(?!\d)")
_WORD = re.compile(r"[^\W_]+")
_SHORT_RUN, _LONG_RUN = 3, 6

_Words = tuple[str, ...]


def _words(text: str) -> _Words:
    return tuple(_WORD.findall(text.casefold()))


def _runs(words: _Words, length: int) -> list[_Words]:
    return [words[start : start + length] for start in range(len(words) - length + 1)]


def without_copies(thinking: str, sections: Sequence[str]) -> str:
    """A sentence is a copy if the report has it, or six of its words in a row, or over half of it in runs of three."""
    sentences = {_words(each) for section in sections for each in (section, *_SENTENCE_END.split(section))}
    report = _words(" ".join(sections))
    short, long = set(_runs(report, _SHORT_RUN)), set(_runs(report, _LONG_RUN))

    def copied(words: _Words) -> bool:
        starts = (start for start, run in enumerate(_runs(words, _SHORT_RUN)) if run in short)
        covered = {start + step for start in starts for step in range(_SHORT_RUN)}
        whole = words in sentences or words == report
        return whole or 2 * len(covered) > len(words) or not long.isdisjoint(_runs(words, _LONG_RUN))

    return "".join(each for each in _SENTENCE_END.split(thinking) if (words := _words(each)) and not copied(words))


def contradicts(sections: Iterable[Reading]) -> bool:
    """Whether one of them asserts a pathology that another denies."""
    stated = {pair for section in sections for pair in section.labels.items()}
    return any((name, "absent") in stated for name, status in stated if status == "present")


def overlap(thinking: Iterable[Entity], report: Iterable[Entity]) -> float:
    """The Jaccard index of their entities, each with its status."""
    ours, theirs = ({(each.tokens.lower(), each.status) for each in side} for side in (thinking, report))
    return len(ours & theirs) / len(ours | theirs) if ours and theirs else 0.0
