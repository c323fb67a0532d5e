"""Aggregate episodes into metrics: a step's means, and the content of summary.json."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from envs.core import Outcome
from envs.core.record import Record
from verl_ext.reporting.bootstrap import Corpus, Estimate, corpus_intervals, interval


def scored(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return the scored outcomes, in an order that does not depend on which episode ended first."""
    return sorted((each for each in outcomes if each.status == "scored"), key=lambda each: (each.case, each.rollout))


def _by_metric(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    by_metric = defaultdict(list)
    for outcome in outcomes:
        for name in outcome.metrics:
            by_metric[name].append(outcome)
    return by_metric


def means(outcomes: Sequence[Outcome], corpus: Corpus) -> dict[str, float]:
    """Return each metric's mean over the scored episodes that have it, and the corpus-level metrics."""
    counted = scored(outcomes)
    found = {name: fmean(each.metrics[name] for each in some) for name, some in _by_metric(counted).items()}
    return found | dict(corpus(counted)) if counted else {}


def estimates(outcomes: Sequence[Outcome], corpus: Corpus) -> dict[str, Estimate]:
    counted = scored(outcomes)
    return {
        name: interval([each.metrics[name] for each in some], [each.patient for each in some])
        for name, some in _by_metric(counted).items()
    } | corpus_intervals(corpus, counted)


def step_figures(records: Sequence[Record], corpus: Corpus) -> dict[str, float]:
    """Return a step's metrics: the means, each reward part over all scored episodes, and the stop reasons."""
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
        "cut_short": fmean(map(_was_cut_short, records)),
        "episodes": len(records),
        "failed": sum(record.status == "failed" for record in records),
    }


def _was_cut_short(record: Record) -> bool:
    chats = record.episode.chats
    return record.stop == "out_of_tokens" or any(chat.kind == "policy" and chat.cut_replies for chat in chats)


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
