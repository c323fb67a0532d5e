"""Finding notes that are versions of one case, which no split may divide."""

import zlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from data_builders.spool import Spool
from envs.core.episode import derive_seed
from envs.selfplay.case import NoteCase
from envs.selfplay.notes import as_text
from rewards.edit_size import words
from rewards.sets import jaccard

_ALIKE = 0.7
_RUN = 4
"""Words in a row that twins are taken to have in common."""
_COMPARED = 8
"""Earlier notes that one is compared with, so that the time stays linear."""
_BOILERPLATE = 32
"""Notes, beyond which a run of words says nothing of a case."""
_RUNS_IN_ALL, _LEAST_RUNS = 4_000_000, 4
"""Of many notes, each is known by only some of its runs: those with the lowest hashes, which its twins choose too."""


def _code(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


class _Index:
    """Arrays throughout, since a million notes must fit in memory."""

    def __init__(self, cases: Sequence[NoteCase] | Spool[NoteCase]) -> None:
        kept = max(_LEAST_RUNS, _RUNS_IN_ALL // max(1, len(cases)))
        keys, self._key_starts = array("I"), array("q", [0])
        self._words, self._word_starts = array("I"), array("q", [0])
        self.seeds = array("q")
        for case in cases:
            text = as_text(case.clean or case.sentences)
            tokens, vocabulary = text.lower().split(), sorted(words(text))
            starts = range(max(1, len(tokens) - _RUN + 1))
            keys.extend(sorted({_code(" ".join(tokens[start : start + _RUN])) for start in starts})[:kept])
            keys.append(_code("|".join(vocabulary)))
            self._key_starts.append(len(keys))
            self._words.extend(map(_code, vocabulary))
            self._word_starts.append(len(self._words))
            self.seeds.append(derive_seed(text))
        order = np.argsort(keys, kind="stable")
        self._holders = np.repeat(np.arange(len(cases), dtype=np.int32), np.diff(self._key_starts))[order]
        self._first = np.searchsorted(np.asarray(keys)[order], keys).astype(np.int32)
        self._own = np.argsort(order).astype(np.int32)

    def candidates(self, note: int) -> list[int]:
        """The earlier notes that share most runs with it."""
        start, end = self._key_starts[note : note + 2]
        shared = Counter[int]()
        places = list(zip(self._first[start:end].tolist(), self._own[start:end].tolist(), strict=True))
        for first, own in places:
            if 0 < own - first < _BOILERPLATE:
                shared.update(self._holders[first:own].tolist())
        first, own = places[-1]
        if own - first >= _BOILERPLATE:  # It has the very words of many others.
            shared[int(self._holders[first])] += len(places)
        return sorted(shared, key=lambda other: (-shared[other], other))[:_COMPARED]

    def twins(self, note: int) -> Iterator[int]:
        own = self._vocabulary(note)
        for other in self.candidates(note):
            if jaccard(own, self._vocabulary(other)) >= _ALIKE:
                yield other

    def _vocabulary(self, note: int) -> set[int]:
        return set(self._words[self._word_starts[note] : self._word_starts[note + 1]])


def case_names(cases: Sequence[NoteCase] | Spool[NoteCase], pairs: Iterable[tuple[int, int]] = ()) -> list[str]:
    """A name for each note, which its twins share, and the notes that it is paired with. Ids play no part."""
    index, leader = _Index(cases), array("q", range(len(cases)))

    def root(note: int) -> int:
        while leader[note] != note:
            leader[note] = leader[leader[note]]
            note = leader[note]
        return note

    for first, second in pairs:
        leader[root(first)] = root(second)
    for note in range(len(cases)):
        for other in index.twins(note):
            leader[root(note)] = root(other)
    seeds = index.seeds
    del index
    for note, seed in enumerate(seeds):
        seeds[root(note)] = min(seeds[root(note)], seed)
    return [f"{seeds[root(note)]:014x}" for note in range(len(cases))]
