"""From episodes to figures: a step's means, and the content of summary.json."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from envs.core import Outcome
from envs.core.record import Record
from verl_ext.reporting.bootstrap import Corpus, Estimate, corpus_intervals, interval


def scored(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """In an order that does not depend on which ended first."""
    return sorted((each for each in outcomes if each.status == "scored"), key=lambda each: (each.case, each.rollout))


def _having(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    having = defaultdict(list)
    for outcome in outcomes:
        for name in outcome.metrics:
            having[name].append(outcome)
    return having


def means(outcomes: Sequence[Outcome], corpus: Corpus) -> dict[str, float]:
    """Each metric over the scored episodes that have it."""
    counted = scored(outcomes)
    found = {name: fmean(each.metrics[name] for each in some) for name, some in _having(counted).items()}
    return found | dict(corpus(counted)) if counted else {}


def estimates(outcomes: Sequence[Outcome], corpus: Corpus) -> dict[str, Estimate]:
    counted = scored(outcomes)
    return {
        name: interval([each.metrics[name] for each in some], [each.patient for each in some])
        for name, some in _having(counted).items()
    } | corpus_intervals(corpus, counted)


def step_figures(records: Sequence[Record], corpus: Corpus) -> dict[str, float]:
    """The means, each reward part over all scored episodes, and how episodes ended."""
    counted = [record for record in records if record.status == "scored"]
    parts: dict[str, float] = defaultdict(float)
    for record in counted:
        for name, value in record.reward_parts.items():
            parts[f"reward/{name}"] += value / len(counted)
    stops = Counter(f"stop/{record.stop}" for record in records)
    return {
        **means([record.outcome for record in counted], corpus),
        **parts,
        **{name: count / len(records) for name, count in stops.items()},
        "episodes": len(records),
        "failed": sum(record.status == "failed" for record in records),
    }


def summarize(
    outcomes: Sequence[Outcome], baselines: Mapping[str, Sequence[Outcome]], corpus: Corpus
) -> dict[str, Any]:
    def summary(group: str | None) -> dict[str, Any]:
        def members(all_of_them: Sequence[Outcome]) -> list[Outcome]:
            return [each for each in all_of_them if group is None or each.group == group]

        own = members(outcomes)
        return {
            "episodes": len(own),
            "failed": sum(each.status == "failed" for each in own),
            "metrics": estimates(own, corpus),
            "baselines": {name: means(members(played), corpus) for name, played in baselines.items()},
        }

    groups = sorted({each.group for each in outcomes if each.group is not None})
    return summary(None) | {"groups": {group: summary(group) for group in groups}}
