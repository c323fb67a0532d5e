"""Measure the assessor as MEDIQA-CORR 2024 does, and write that benchmark's run file."""

import re
from collections.abc import Sequence
from typing import Any

from envs.core import Outcome
from envs.core.episode import derive_seed
from envs.selfplay.case import Label
from envs.selfplay.replies import Verdict, verdict_word
from rewards import detection, ngrams


def name_of(note: Sequence[str]) -> str:
    return f"note {derive_seed(*note):014x}"


def rouge1(correction: str, reference: str) -> float:
    return ngrams.rouge(correction, reference)["rouge1"] if correction and reference else 0.0


def fields(verdict: Verdict | None) -> dict[str, Any]:
    return {
        "assessor_prediction": verdict and verdict_word(verdict.has_error),
        "assessor_sentence": verdict and verdict.sentence,
        "assessor_correction": (verdict and verdict.correction) or None,
    }


def metrics(verdict: Verdict | None, truth: Label, with_corrections: bool) -> dict[str, float]:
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
    pairs = [(each.fields["ground_truth"], each.fields["assessor_prediction"]) for each in outcomes]
    if not (pairs := [pair for pair in pairs if pair[0]]):
        return {}
    flags = ((truth == "INCORRECT", said == "INCORRECT") for truth, said in pairs)
    return {"balanced_accuracy": detection.balanced_accuracy(pairs), **detection.precision_recall_f1(flags)}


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
