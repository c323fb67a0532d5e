"""Score classifications. The counting is done here for speed, since a bootstrap calls these a thousand times."""

from collections import Counter
from collections.abc import Hashable, Iterable
from statistics import fmean


def balanced_accuracy(pairs: Iterable[tuple[Hashable, Hashable]]) -> float:
    """Return the mean recall of the classes that occur, from pairs of truth and answer."""
    counts = Counter(pairs)
    sizes: Counter[Hashable] = Counter()
    for (truth, _), count in counts.items():
        sizes[truth] += count
    return fmean(counts[truth, truth] / size for truth, size in sizes.items())


def precision_recall_f1(pairs: Iterable[tuple[bool, bool]]) -> dict[str, float]:
    """Score pairs of truth and answer. Precision is 0 if nothing is flagged. With no true case, the result is empty."""
    counts = Counter(pairs)
    found, missed, false = counts[True, True], counts[True, False], counts[False, True]
    if not found + missed:
        return {}
    return {
        "precision": found / max(1, found + false),
        "recall": found / (found + missed),
        "f1": 2 * found / (2 * found + missed + false),
    }


def macro_f1(pairs: Iterable[tuple[Hashable, Hashable]]) -> float:
    """Return the mean F1 of the classes that are true or answered. An answer of None is a miss, and no class."""
    hits, mentions = Counter[Hashable](), Counter[Hashable]()
    for (truth, answer), count in Counter(pairs).items():
        hits[truth] += count * (truth == answer)
        mentions[truth] += count
        mentions[answer] += count
    return fmean(2 * hits[name] / count for name, count in mentions.items() if name is not None)


def cohens_kappa(pairs: Iterable[tuple[Hashable, Hashable]]) -> float:
    """Return how far pairs of truth and answer agree beyond chance: 1 if all do. It needs two classes."""
    counts, truths, answers = Counter(pairs), Counter[Hashable](), Counter[Hashable]()
    for (truth, answer), count in counts.items():
        truths[truth] += count
        answers[answer] += count
    by_chance = sum(count * answers[name] for name, count in truths.items()) / counts.total()
    return (sum(counts[name, name] for name in truths) - by_chance) / (counts.total() - by_chance)
