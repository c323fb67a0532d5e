"""Measure the assessor as MEDIQA-CORR 2024 does, and each round (a training step), and warn if training goes wrong."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from envs.core.episode import Outcome, Record
from envs.selfplay.case import Label
from envs.selfplay.replies import Verdict, verdict_word
from rewards import detection, ngrams

_WINDOW = 5
"""The warnings pool this many rounds, since one alone is noisy."""
_MIN_COUNT = 20
"""A rate over fewer attempts or games than this says too little."""
_MAX_ACCEPTANCE_DROP = 0.15
Lines = Sequence[Mapping[str, Any]]


def rouge1(correction: str, reference: str) -> float:
    return ngrams.rouge(correction, reference)["rouge1"] if correction and reference else 0.0


def verdict_fields(verdict: Verdict | None) -> dict[str, Any]:
    return {
        "assessor_prediction": verdict and verdict_word(verdict.has_error),
        "assessor_sentence": verdict and verdict.sentence,
        "assessor_correction": (verdict and verdict.correction) or None,
    }


def verdict_metrics(verdict: Verdict | None, truth: Label, with_corrections: bool) -> dict[str, float]:
    """Return a verdict's metrics, for what the label gives. An unreadable verdict is wrong on every count."""
    found: dict[str, float] = {
        "flag_accuracy": verdict is not None and verdict.has_error == truth.has_error,
        "flag_rate": verdict is not None and verdict.has_error,
        "unreadable": verdict is None,
    }
    if not truth.has_error or truth.sentence is not None:
        found["sentence_accuracy"] = verdict is not None and verdict.sentence == truth.sentence
    if with_corrections and not truth.has_error:
        found["correction_composite"] = verdict is not None and not verdict.correction
    elif with_corrections and truth.correction:
        overlap = rouge1(verdict.correction if verdict else "", truth.correction)
        found |= {"correction_rouge1": overlap, "correction_composite": overlap}
    return found


def summarize(outcomes: Sequence[Outcome]) -> dict[str, float]:
    passed = [attempt["reason"] is None for each in outcomes for attempt in each.fields.get("vcf_attempts", ())]
    acceptance = {"vcf_acceptance_rate": fmean(passed)} if passed else {}
    pairs = [(each.fields["ground_truth"], each.fields["assessor_prediction"]) for each in outcomes]
    if not (pairs := [pair for pair in pairs if pair[0]]):
        return acceptance
    flags = ((truth == "INCORRECT", said == "INCORRECT") for truth, said in pairs)
    return {
        "balanced_accuracy": detection.balanced_accuracy(pairs),
        **detection.precision_recall_f1(flags),
    } | acceptance


def run_file(outcomes: Sequence[Outcome]) -> str:
    """Return a line for each note's first rollout. The format has no unreadable verdict, so that counts as no error."""
    lines = []
    for outcome in outcomes:
        said = outcome.fields
        if outcome.status == "scored" and outcome.rollout == 0 and said["game"] == "real":
            sentence, correction = said["assessor_sentence"], said["assessor_correction"]
            name, flag = re.sub(r"\s", "_", outcome.case), int(said["assessor_prediction"] == "INCORRECT")
            quoted = f'"{correction}"' if correction else "NA"
            lines.append(f"{name} {flag} {-1 if sentence is None else sentence} {quoted}\n")
    return "".join(lines)


def figures(records: Sequence[Record]) -> dict[str, Any]:
    """Return a round's metrics. A rate with nothing to count is null. The filter's rates include void games."""
    reasons = [attempt["reason"] for record in records for attempt in record.episode.fields.get("vcf_attempts", ())]
    rejections = Counter(filter(None, reasons))
    scored = [record for record in records if record.status == "scored"]
    found: dict[str, Any] = {
        "mean_reward": _mean([record.reward or 0.0 for record in scored]),
        "vcf_acceptance_rate": _mean([reason is None for reason in reasons]),
        "total_generations": len(reasons),
        "total_rejections": rejections.total(),
        "rejection_rate": _mean([reason is not None for reason in reasons]),
        "rejection_counts_by_reason": dict(rejections.most_common()),
    }
    for role in ("injector", "assessor"):
        wins = [won for record in scored if (won := record.episode.fields[f"{role}_won"]) is not None]
        chats = (chat for record in scored for chat in record.episode.chats)
        rewards = [sum(chat.rewards.values()) for chat in chats if chat.role == role and chat.kind == "policy"]
        found |= {
            f"{role}_games": len(wins),
            f"{role}_win_rate": _mean(wins),
            f"{role}_reward": _mean(rewards),
            f"{role}_reward_std": pstdev(rewards) if len(rewards) > 1 else None,
        }
    assessed = [record.episode.metrics for record in scored if "flag_rate" in record.episode.metrics]
    return found | {name: _mean([each[name] for each in assessed]) for name in ("flag_rate", "unreadable")}


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _pooled(lines: Lines, rate: str, size: str) -> float | None:
    total = sum(line[size] for line in lines)
    return sum(line[rate] * line[size] for line in lines if line[size]) / total if total >= _MIN_COUNT else None


def training_warnings(lines: Lines) -> dict[str, str]:
    return _filter_warnings(lines) | _reward_warnings(lines[-1]) | _player_warnings(lines)


def _filter_warnings(lines: Lines) -> dict[str, str]:
    recent, found = lines[-_WINDOW:], {}
    rate, earlier = (
        _pooled(some, "vcf_acceptance_rate", "total_generations") for some in (recent, lines[:-_WINDOW][-4 * _WINDOW :])
    )
    if rate is None:
        return {}
    reasons = sum((Counter(line["rejection_counts_by_reason"]) for line in recent), Counter[str]())
    mostly = max(reasons, key=reasons.__getitem__, default="")
    if rate < 0.5:
        found["acceptance_low"] = (
            f"The filter accepts only {rate:.0%} of the injector's attempts, and rejects most as {mostly}. "
            "Warm-start the injector with `medrl sft`, raise roles.injector.max_tokens if its replies are cut, "
            "or set env.vcf.preset=lenient."
        )
    if rate > 0.95:
        found["acceptance_high"] = (
            f"The filter accepts {rate:.0%} of the injector's attempts, so it may be too loose. Read some edits, and "
            "if they are crude, lower env.vcf.max_word_edits or raise env.vcf.min_jaccard."
        )
    if earlier is not None and earlier - rate > _MAX_ACCEPTANCE_DROP:
        found["acceptance_falling"] = (
            f"The filter's acceptance has fallen from {earlier:.0%} to {rate:.0%}, mostly by {mostly}: the injector "
            "is drifting. Lower actor_rollout_ref.actor.optim.lr, or raise the KL coefficient."
        )
    return found


def _reward_warnings(line: Mapping[str, Any]) -> dict[str, str]:
    return {
        f"{role}_flat": (
            f"All the {role}'s rewards in this round were {line[f'{role}_reward']:g}, which teaches it nothing. "
            "If it cannot keep the format, warm-start it with `medrl sft`; otherwise raise "
            "actor_rollout_ref.rollout.temperature or data.train_batch_size."
        )
        for role in ("injector", "assessor")
        if line[f"{role}_reward_std"] == 0
    }


def _player_warnings(lines: Lines) -> dict[str, str]:
    recent, found = lines[-_WINDOW:], {}
    rates = ("assessor_win_rate", "flag_rate", "unreadable")
    wins, flags, unreadable = (_pooled(recent, rate, "assessor_games") for rate in rates)
    if wins is not None and wins > 0.8:
        found["assessor_wins"] = (
            f"The assessor wins {wins:.0%} of its games, so the edits are too easy to teach it much. Raise "
            "actor_rollout_ref.rollout.temperature for more varied edits, or use harder notes."
        )
    if unreadable is not None and unreadable > 0.25:
        found["unreadable"] = (
            f"{unreadable:.0%} of the assessor's verdicts are unreadable, and the injector wins those games for "
            "nothing. Raise roles.assessor.max_tokens if they are cut, or use an assessor that has had `medrl sft`."
        )
    elif flags is not None and not 0.1 <= flags <= 0.9:
        found["one_verdict"] = (
            f"The assessor flags {flags:.0%} of the notes, so it gives nearly one answer to all. Check with "
            "`medrl audit` that env.mix is even, and lower actor_rollout_ref.actor.optim.lr."
        )
    halves = [_pooled(some, "injector_win_rate", "injector_games") for some in (lines[:-_WINDOW][-_WINDOW:], recent)]
    if len(lines) >= 2 * _WINDOW and all(rate is not None and 0.45 <= rate <= 0.55 for rate in halves):
        found["even"] = (
            "The injector's win rate has settled near 0.5. Evenly matched players give that, and so does an assessor "
            "that guesses. Judge by val/balanced_accuracy; if that is near 0.5 too, warm-start the assessor for longer."
        )
    return found
