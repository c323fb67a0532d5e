"""Measure what several rollouts of a case achieve together: pass@k, the best reward of k, and the majority vote."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import comb
from statistics import fmean

from envs.core import Outcome
from envs.core.episode import FINAL_ANSWER
from envs.core.mix import TASK_FIELD


def expected_best(values: Sequence[float], k: int) -> float:
    """Return the mean, over all choices of `k` values, of their highest. For 0 and 1 this is the unbiased pass@k."""
    return sum(value * (comb(lower, k - 1) / comb(len(values), k)) for lower, value in enumerate(sorted(values)))


def majority_correct(answers: Sequence[tuple[str | None, bool]]) -> float:
    """Return whether the commonest answer is correct, as a mean over any that tie. None is no vote."""
    votes = defaultdict(list)
    for answer, correct in answers:
        if answer is not None:
            votes[answer].append(correct)
    most = max(map(len, votes.values()), default=0)
    return fmean(fmean(own) for own in votes.values() if len(own) == most) if votes else 0.0


def with_repeat_metrics(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return one evaluation's outcomes, each with the metrics of its case's rollouts together, if there are several."""
    rollouts = 1 + max((each.rollout for each in outcomes), default=0)
    if rollouts == 1:
        return list(outcomes)
    by_case = defaultdict(list)
    for each in outcomes:
        if each.status == "scored":
            by_case[each.patient, each.case].append(each)
    found = {case: _metrics(own, rollouts) for case, own in by_case.items()}
    return [
        replace(each, metrics={**each.metrics, **found[each.patient, each.case]}) if each.status == "scored" else each
        for each in outcomes
    ]


def _metrics(own: Sequence[Outcome], rollouts: int) -> dict[str, float]:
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
