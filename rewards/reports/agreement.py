"""Score how far a report agrees with its reference."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from statistics import fmean
from typing import Literal

from rewards.reports.reading import FIVE, PATHOLOGIES, Entity
from rewards.sets import set_f1

Level = Literal["simple", "partial", "complete"]
LEVELS: tuple[Level, ...] = ("simple", "partial", "complete")

_CERTAINTY = {"absent": 0.0, "uncertain": 0.5, "present": 1.0}


def entity_f1(said: Iterable[Entity], truth: Iterable[Entity], level: Level) -> float:
    return set_f1(_facts(said, level), _facts(truth, level))


def _facts(entities: Iterable[Entity], level: Level) -> set[Hashable]:
    facts: set[Hashable] = set()
    for each in entities:
        if level == "simple" or not each.relations:
            facts.add((each.tokens, each.kind, each.status))
        elif level == "partial":
            facts.add((each.tokens, each.kind, each.status, True))
        else:
            # RadGraph's F1 ignores letter case here, and nowhere else.
            facts.update((each.tokens.lower(), each.kind, each.status, how, to.lower()) for how, to in each.relations)
    return facts


def hedging_agreement(said: Iterable[Entity], truth: Iterable[Entity]) -> float:
    """Score agreement in certainty: 1 for each shared observation, 0.5 if one side hedges, and 0 if they conflict.

    The sum is over the mean number of observations. Over the shared ones alone, one safe remark would earn it all.
    """
    ours, theirs = _certainties(said), _certainties(truth)
    agreed = sum(1 - abs(ours[name] - theirs[name]) for name in ours.keys() & theirs.keys())
    return 2 * agreed / (len(ours) + len(theirs)) if agreed else 0.0


def _certainties(entities: Iterable[Entity]) -> dict[str, float]:
    found: dict[str, float] = {}
    for each in entities:
        if each.kind.startswith("observation"):
            name = each.tokens.lower()
            found[name] = max(found.get(name, 0.0), _CERTAINTY[each.status])
    return found


def pathology_f1(pairs: Sequence[tuple[Collection[str], Collection[str]]]) -> dict[str, float]:
    """Return micro and macro F1 from pairs of predicted and true pathologies. In macro F1, an unnamed class is 0."""
    hits = Counter(name for said, truth in pairs for name in said if name in truth)
    named = Counter(name for pair in pairs for side in pair for name in side)

    def f1(classes: Sequence[str]) -> float:
        return 2 * sum(hits[name] for name in classes) / max(1, sum(named[name] for name in classes))

    found = {}
    for classes in (PATHOLOGIES, FIVE):
        found[f"micro{len(classes)}"] = f1(classes)
        found[f"macro{len(classes)}"] = fmean(f1([name]) for name in classes)
    return found
