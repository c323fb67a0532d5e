"""The search for twins: near-duplicate notes that are versions of one case, and so must stay in one split."""

import zlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from data_builders.spool import Spool
from envs.core.episode import derive_seed
from envs.selfplay.case import NoteCase, as_text
from rewards.edit_size import words
from rewards.sets import jaccard

_MIN_JACCARD = 0.7
_NGRAM_WORDS = 4
"""Twins are assumed to share an n-gram of this many words."""
_MAX_CANDIDATES = 8
"""A note is compared with at most this many earlier ones, so that the time stays linear."""
_BOILERPLATE = 32
"""An n-gram that this many notes share is boilerplate, and says nothing of a case."""
_RUNS_IN_ALL, _MIN_NGRAMS = 4_000_000, 4
"""With many notes, each is indexed by only some n-grams: those with the lowest hashes, which its twins pick too."""


def _code(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


class _Index:
    """An index of the notes that share n-grams. It uses arrays, since a million notes must fit in memory."""

    def __init__(self, cases: Sequence[NoteCase] | Spool[NoteCase]) -> None:
        kept = max(_MIN_NGRAMS, _RUNS_IN_ALL // max(1, len(cases)))
        keys, self._key_starts = array("I"), array("q", [0])
        self._words, self._word_starts = array("I"), array("q", [0])
        self.seeds = array("q")
        for case in cases:
            text = as_text(case.clean or case.sentences)
            tokens, vocabulary = text.lower().split(), sorted(words(text))
            starts = range(max(1, len(tokens) - _NGRAM_WORDS + 1))
            keys.extend(sorted({_code(" ".join(tokens[start : start + _NGRAM_WORDS])) for start in starts})[:kept])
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
        """Return the earlier notes that share the most n-grams with this note."""
        start, end = self._key_starts[note : note + 2]
        shared = Counter[int]()
        places = list(zip(self._first[start:end].tolist(), self._own[start:end].tolist(), strict=True))
        for first, own in places:
            if 0 < own - first < _BOILERPLATE:
                shared.update(self._holders[first:own].tolist())
        first, own = places[-1]
        if own - first >= _BOILERPLATE:  # Many other notes have exactly this vocabulary.
            shared[int(self._holders[first])] += len(places)
        return sorted(shared, key=lambda other: (-shared[other], other))[:_MAX_CANDIDATES]

    def twins(self, note: int) -> Iterator[int]:
        own = self._vocabulary(note)
        return (other for other in self.candidates(note) if jaccard(own, self._vocabulary(other)) >= _MIN_JACCARD)

    def _vocabulary(self, note: int) -> set[int]:
        return set(self._words[self._word_starts[note] : self._word_starts[note + 1]])


def case_names(cases: Sequence[NoteCase] | Spool[NoteCase], pairs: Iterable[tuple[int, int]] = ()) -> list[str]:
    """Return a name for each note, which its twins and the notes paired with it share. Ids play no part."""
    index, parent = _Index(cases), array("q", range(len(cases)))

    def root(note: int) -> int:
        while parent[note] != note:
            parent[note] = parent[parent[note]]
            note = parent[note]
        return note

    for first, second in pairs:
        parent[root(first)] = root(second)
    for note in range(len(cases)):
        for other in index.twins(note):
            parent[root(note)] = root(other)
    seeds = index.seeds
    del index
    for note, seed in enumerate(seeds):
        seeds[root(note)] = min(seeds[root(note)], seed)
    return [f"{seeds[root(note)]:014x}" for note in range(len(cases))]
