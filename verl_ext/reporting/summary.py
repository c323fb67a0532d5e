"""Metrics over episodes: a step's means, and the content of summary.json, with intervals and completeness.

Intervals are 95% percentile bootstrap intervals. They resample whole patients, since one patient's episodes are alike.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict

import numpy as np

from envs.core import Outcome
from envs.core.episode import FINAL_ANSWER, Record
from envs.core.mix import TASK_FIELD
from verl_ext.runs.episode_store import read_episodes

Corpus = Callable[[Sequence[Outcome]], Mapping[str, float]]
"""The type of an environment's `summarize`, which computes metrics over a whole set of episodes."""
_RESAMPLES, _AT_ONCE = 2000, 50
_CORPUS_RESAMPLES = 1000
_MIN_PATIENTS = 5
_LOOP = re.compile(r"(.+)\1{2,}", re.DOTALL)
_LOOP_WINDOW = 1500
"""A reply is in a loop if half of so many last characters, or more, are one passage three times or more."""


class Estimate(TypedDict):
    """A mean with its interval, whose ends are None with few patients or if all score alike."""

    mean: float
    low: float | None
    high: float | None


def summarize(
    outcomes: Sequence[Outcome], baselines: Mapping[str, Sequence[Outcome]], corpus: Corpus
) -> dict[str, Any]:
    """Return the content of summary.json: each metric's estimate beside the baselines, in all and by group."""

    def summary(group: str | None) -> dict[str, Any]:
        def members(all_of_them: Sequence[Outcome]) -> list[Outcome]:
            return [each for each in all_of_them if group is None or each.group == group]

        own = members(outcomes)
        return {
            "episodes": len(own),
            "failed": sum(each.status == "failed" for each in own),
            "metrics": _estimates(own, corpus),
            "baselines": {name: means(members(played), corpus) for name, played in baselines.items()},
        }

    groups = sorted({each.group for each in outcomes if each.group is not None})
    return summary(None) | {"groups": {group: summary(group) for group in groups}}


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


def scored(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return the scored outcomes, in an order that does not depend on which episode ended first."""
    return sorted((each for each in outcomes if each.status == "scored"), key=lambda each: (each.case, each.rollout))


def means(outcomes: Sequence[Outcome], corpus: Corpus) -> dict[str, float]:
    """Return each metric's mean over the scored episodes that have it, and the corpus-level metrics."""
    counted = scored(outcomes)
    found = {name: fmean(each.metrics[name] for each in some) for name, some in _by_metric(counted).items()}
    return found | dict(corpus(counted)) if counted else {}


def _estimates(outcomes: Sequence[Outcome], corpus: Corpus) -> dict[str, Estimate]:
    counted = scored(outcomes)
    return {
        name: interval([each.metrics[name] for each in some], [each.patient for each in some])
        for name, some in _by_metric(counted).items()
    } | corpus_intervals(corpus, counted)


def _by_metric(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    by_metric = defaultdict(list)
    for outcome in outcomes:
        for name in outcome.metrics:
            by_metric[name].append(outcome)
    return by_metric


def _was_cut_short(record: Record) -> bool:
    chats = record.episode.chats
    return record.stop == "out_of_tokens" or any(chat.kind == "policy" and chat.cut_replies for chat in chats)


def interval(values: Sequence[float], patients: Sequence[str]) -> Estimate:
    _, owner = np.unique(patients, return_inverse=True)
    sums, counts = np.bincount(owner, values), np.bincount(owner)
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(sums), size=(_AT_ONCE, len(sums))) for _ in range(_RESAMPLES // _AT_ONCE))
    resampled = [mean for drawn in draws for mean in (sums[drawn].sum(1) / counts[drawn].sum(1)).tolist()]
    return _percentile_interval(float(np.mean(values)), resampled, len(sums))


def corpus_intervals(corpus: Corpus, outcomes: Sequence[Outcome], minus: Sequence[Outcome] = ()) -> dict[str, Estimate]:
    """Return intervals for corpus-level metrics, or with `minus` for their difference on the same patients."""
    sides: list[dict[str, list[Outcome]]] = [defaultdict(list), defaultdict(list)]
    for side, members in zip(sides, (outcomes, minus), strict=True):
        for outcome in members:
            side[outcome.patient].append(outcome)
    patients = sorted(sides[0])

    def measure(drawn: Sequence[str]) -> Mapping[str, float]:
        found = corpus([outcome for patient in drawn for outcome in sides[0][patient]])
        if not minus:
            return found
        other = corpus([outcome for patient in drawn for outcome in sides[1][patient]])
        return {name: value - other[name] for name, value in found.items() if name in other}

    if not patients or not (whole := measure(patients)):
        return {}
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(patients), size=len(patients)).tolist() for _ in range(_CORPUS_RESAMPLES))
    resampled = [measure([patients[index] for index in drawn]) for drawn in draws]
    return {
        name: _percentile_interval(value, [each[name] for each in resampled if name in each], len(patients))
        for name, value in whole.items()
    }


def _percentile_interval(value: float, resampled: Sequence[float], patients: int) -> Estimate:
    low, high = map(float, np.percentile(resampled, [2.5, 97.5]))
    if patients < _MIN_PATIENTS or math.isclose(low, high, abs_tol=1e-12):
        return {"mean": float(value), "low": None, "high": None}
    return {"mean": float(value), "low": low, "high": high}


def expected_best(values: Sequence[float], k: int) -> float:
    """Return the mean, over all choices of `k` values, of their highest. For 0 and 1 this is the unbiased pass@k."""
    choices = math.comb(len(values), k)
    return sum(value * (math.comb(lower, k - 1) / choices) for lower, value in enumerate(sorted(values)))


def majority_correct(answers: Sequence[tuple[str | None, bool]]) -> float:
    """Return whether the commonest answer is correct, as a mean over any that tie. None is no vote."""
    votes = defaultdict(list)
    for answer, correct in answers:
        if answer is not None:
            votes[answer].append(correct)
    most = max(map(len, votes.values()), default=0)
    return fmean(fmean(own) for own in votes.values() if len(own) == most) if votes else 0.0


def with_repeat_metrics(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Add pass@k, the best reward of k and the majority vote to the outcomes, if a case has several rollouts."""
    rollouts = 1 + max((each.rollout for each in outcomes), default=0)
    if rollouts == 1:
        return list(outcomes)
    by_case = defaultdict(list)
    for each in outcomes:
        if each.status == "scored":
            by_case[each.patient, each.case].append(each)
    found = {case: _repeat_metrics(own, rollouts) for case, own in by_case.items()}
    return [
        replace(each, metrics={**each.metrics, **found[each.patient, each.case]}) if each.status == "scored" else each
        for each in outcomes
    ]


def _repeat_metrics(own: Sequence[Outcome], rollouts: int) -> dict[str, float]:
    """Return a case's metrics for each power of 2 and for all rollouts, as far as enough of them were scored."""
    sizes = sorted({2**power for power in range(1, rollouts.bit_length())} | {rollouts})
    rewards = [each.metrics["reward"] for each in own]
    found = {f"best_reward@{k}": expected_best(rewards, k) for k in sizes if k <= len(own)}
    if all(isinstance(each.fields.get(FINAL_ANSWER), dict) for each in own):
        answers = [(each.fields[FINAL_ANSWER]["answer"], each.fields[FINAL_ANSWER]["correct"]) for each in own]
        found |= {f"pass@{k}": expected_best([right for _, right in answers], k) for k in sizes if k <= len(own)}
        found[f"majority@{rollouts}"] = majority_correct(answers)
    prefix = f"{own[0].fields[TASK_FIELD]['name']}/" if TASK_FIELD in own[0].fields else ""
    return {f"{prefix}{name}": value for name, value in found.items()}


def failures(played: Mapping[str, Sequence[Outcome]]) -> Iterator[str]:
    """Yield a sentence for each player, such as the policy or a baseline, that has failed episodes."""
    for who, outcomes in played.items():
        if failed := sum(each.status == "failed" for each in outcomes):
            yield f"{failed} of the {len(outcomes)} episodes of {who} failed."


def cut_short(file: Path, loops_are_final: bool) -> Counter[str]:
    """Count the scored episodes in which the policy was cut short, by the key of the limit that did it.

    Greedy decoding never leaves a loop, so with `loops_are_final` no limit is blamed for a reply that is in one.
    """
    limits: Counter[str] = Counter()
    for _, episode in read_episodes(file):
        if episode and episode["status"] == "scored":
            chats = [chat for chat in episode["chats"] if chat["kind"] == "policy"]
            loops = [_loops(chat) * loops_are_final for chat in chats]
            cut = (chat for chat, own in zip(chats, loops, strict=True) if chat["cut_replies"] > own)
            if episode["stop"] == "out_of_tokens" and not any(loops):
                limits["data.max_response_length"] += 1
            elif chat := next(cut, None):
                limits[f"roles.{chat['role']}.max_tokens"] += 1
    return limits


def _loops(chat: Mapping[str, Any]) -> int:
    ends = (turn["content"][: -_LOOP_WINDOW - 1 : -1] for turn in chat["turns"] if turn["role"] == "assistant")
    return sum(2 * found.end() >= len(end) for end in ends if (found := _LOOP.match(end)))


def with_completeness(summary: dict[str, Any], reasons: Sequence[str]) -> dict[str, Any]:
    """Mark a summary as complete or not. If not, its scores move to `partial`, where none is taken for the model's."""
    if not reasons:
        return summary | {"complete": True}
    partial = {name: summary[name] for name in ("metrics", "baselines", "groups")}
    return summary | {name: {} for name in partial} | {"complete": False, "incomplete": reasons, "partial": partial}
