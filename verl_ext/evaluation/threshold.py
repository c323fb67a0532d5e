"""Abstaining by a reply's log-probability: applying a threshold, choosing one, and the curve of risk against coverage.

A threshold acts after an episode has been scored, so the model's own decision stays in the log beside it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any, NamedTuple

from envs.core import Env, Episode, Outcome
from envs.core.abstaining import DECISION, REWARD_PART, Decision, abstaining_of, decision_in
from envs.core.episode import FINAL_ANSWER, Record

LOG_PROB = "log_prob"
"""The field of an episode's log line that holds the log-probability of the policy's replies."""
_MAX_POINTS = 200


class _Withholding(NamedTuple):
    """What an episode becomes if its answer is withheld."""

    reward_change: float
    metrics: dict[str, float]
    fields: dict[str, Any]


def log_prob_of(episode: Episode) -> float | None:
    """Return the sum over all tokens that the policy sampled, or None if an API or a script played it."""
    speakers: list[Any] = [chat.speaker for chat in episode.chats if chat.kind == "policy"]
    if not speakers or not all(hasattr(speaker, "log_probs") for speaker in speakers):
        return None
    return float(sum(sum(speaker.log_probs) for speaker in speakers))


def threshold_of(env: Env[Any]) -> float | None:
    threshold = (settings := abstaining_of(env.config)) and settings.below_log_prob
    assert threshold is None or isinstance(threshold, float), "a run's folder is replaced by its number before play"
    return threshold


def apply_threshold(record: Record, threshold: float | None) -> None:
    """Log the log-probability of an episode in which the policy could abstain, and withhold an answer under it."""
    episode = record.episode
    if record.status != "scored" or not decision_in(episode.fields) or (log_prob := log_prob_of(episode)) is None:
        return
    episode.log(**{LOG_PROB: log_prob})
    if change := _withholding(episode.metrics, episode.fields, threshold):
        rewarded = next(chat for chat in episode.chats if REWARD_PART in chat.rewards)
        rewarded.reward(**{REWARD_PART: change.reward_change})
        episode.metrics, episode.fields = change.metrics, change.fields


def at_threshold(outcomes: Sequence[Outcome], threshold: float | None) -> list[Outcome]:
    """Return the outcomes as an evaluation with `env.abstain.below_log_prob=threshold` would have scored them."""

    def rescored(outcome: Outcome) -> Outcome:
        if outcome.status != "scored":
            return outcome
        decision, log_prob = _confidence(outcome)
        if decision.withheld and (threshold is None or log_prob >= threshold):
            raise ValueError("these episodes were played with a higher threshold")
        if not (change := _withholding(outcome.metrics, outcome.fields, threshold)):
            return outcome
        reward = outcome.metrics["reward"] + change.reward_change
        return replace(outcome, metrics=change.metrics | {"reward": reward}, fields=change.fields)

    return list(map(rescored, outcomes))


def _withholding(
    metrics: Mapping[str, float], fields: Mapping[str, Any], threshold: float | None
) -> _Withholding | None:
    before = Decision(**fields[DECISION])
    if threshold is None or not before.answered or fields[LOG_PROB] >= threshold:
        return None
    after = replace(before, withheld=True)
    others = {name: value for name, value in metrics.items() if name not in before.metrics}
    vote = {FINAL_ANSWER: {"answer": None, "correct": not after.answerable}} if FINAL_ANSWER in fields else {}
    return _Withholding(
        after.reward - before.reward, others | after.metrics, {**fields, **vote, DECISION: asdict(after)}
    )


def has_log_probs(outcomes: Sequence[Outcome]) -> bool:
    """Return whether every scored episode has a decision and a log-probability, as the functions below need."""
    return all(decision_in(each.fields) and LOG_PROB in each.fields for each in outcomes if each.status == "scored")


def best_threshold(outcomes: Sequence[Outcome], wrong_cost: float) -> float | None:
    """Return the lowest threshold with the highest RS(wrong_cost) on these outcomes, or None if none raises it.

    It lies midway between the log-probabilities on either side. Choose it on validation, and score other cases.
    """
    levels = list(_levels(outcomes))[::-1]
    best, best_gain, gain = None, 1e-9, 0.0  # Rounding must not break a tie.
    for place, (log_prob, decisions) in enumerate(levels):
        for each in decisions:
            gain += replace(each, withheld=True).reliability(wrong_cost) - each.reliability(wrong_cost)
        threshold = (log_prob + levels[place + 1][0]) / 2 if place + 1 < len(levels) else 0.0
        if gain > best_gain and threshold > log_prob:
            best, best_gain = threshold, gain
    return best


def risk_coverage(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Return the share of wrong answers against the share of cases answered, as a threshold falls, and the area.

    The curve ends at the model's own coverage. Answers of equal log-probability enter together, and the area is the
    mean over all their orders.
    """
    total = sum(each.status == "scored" for each in outcomes)
    points, answered, wrong, area = [], 0, 0, 0.0
    for log_prob, decisions in _levels(outcomes):
        size, errors = len(decisions), sum(not each.right for each in decisions)
        area += sum((wrong + errors * count / size) / (answered + count) for count in range(1, size + 1)) / total
        answered, wrong = answered + size, wrong + errors
        points.append({"coverage": answered / total, "risk": wrong / answered, LOG_PROB: log_prob})
    stride = max(1, -(-len(points) // _MAX_POINTS))
    return {"area": area if points else None, "points": points[::-stride][::-1]}


def _levels(outcomes: Sequence[Outcome]) -> Iterator[tuple[float, list[Decision]]]:
    """Yield each log-probability with the model's answers that have it, withheld or not, from the highest down."""
    found = (_confidence(each) for each in outcomes if each.status == "scored")
    answers = sorted((each for each in found if not each[0].abstained), key=lambda each: -each[1])
    for log_prob, tied in groupby(answers, lambda each: each[1]):
        yield log_prob, [replace(decision, withheld=False) for decision, _ in tied]


def _confidence(outcome: Outcome) -> tuple[Decision, float]:
    if not has_log_probs([outcome]):
        raise ValueError("only a local model's evaluation, in a task that allows abstaining, has log-probabilities")
    return Decision(**outcome.fields[DECISION]), outcome.fields[LOG_PROB]
