"""Finding notes that are versions of one case, which no split may divide."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from envs.core.episode import derive_seed
from envs.selfplay.case import NoteCase
from envs.selfplay.notes import as_text
from rewards.edit_size import jaccard, words

_ALIKE = 0.7
_RUN = 4
"""Words in a row that twins are taken to have in common."""
_COMPARED = 8
"""Earlier notes that one is compared with, so that the time stays linear."""
_BOILERPLATE = 32
"""Notes, beyond which a run of words says nothing of a case."""


def case_names(cases: Sequence[NoteCase], pairs: Iterable[tuple[int, int]] = ()) -> list[str]:
    """A name for each note, which its twins share, and the notes that it is paired with. Ids play no part."""
    texts = [as_text(case.clean or case.sentences) for case in cases]
    vocabularies = [words(text) for text in texts]
    leader = list(range(len(texts)))

    def root(note: int) -> int:
        while leader[note] != note:
            leader[note] = leader[leader[note]]
            note = leader[note]
        return note

    for first, second in pairs:
        leader[root(first)] = root(second)
    holders: dict[int, list[int]] = defaultdict(list)
    for note, text in enumerate(texts):
        tokens = text.lower().split()
        runs = {hash(tuple(tokens[start : start + _RUN])) for start in range(max(1, len(tokens) - _RUN + 1))}
        shared: dict[int, int] = defaultdict(int)
        for run in [*runs, hash(frozenset(vocabularies[note]))]:
            if len(holders[run]) < _BOILERPLATE:
                for other in holders[run]:
                    shared[other] += 1
                holders[run].append(note)
            elif run not in runs:
                shared[holders[run][0]] += len(runs)
        for other in sorted(shared, key=lambda other: (-shared[other], other))[:_COMPARED]:
            if jaccard(vocabularies[note], vocabularies[other]) >= _ALIKE:
                leader[root(note)] = root(other)

    names: dict[int, int] = {}
    for note, text in enumerate(texts):
        names[root(note)] = min(names.get(root(note), 2**63), derive_seed(text))
    return [f"{names[root(note)]:014x}" for note in range(len(texts))]
