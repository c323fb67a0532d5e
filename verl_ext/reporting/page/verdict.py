"""Write a report's opening lines: which step the result is of, and how it compares with the start and the baselines."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from envs.core import Env, Outcome
from verl_ext.reporting.comparison import Difference, differences
from verl_ext.reporting.summary import scored
from verl_ext.reporting.tables import number, with_interval

_CASES_FOR_A_SIGN_TEST = 6


def is_incomplete(summary: Mapping[str, Any]) -> bool:
    """Return whether a summary is of an evaluation that gave no score. A validation's has a `step`."""
    return not summary.get("complete", "step" in summary or not summary.get("failed"))


def basis(command: str, config: Mapping[str, Any], summary: Mapping[str, Any], cases: int) -> str:
    """Return a sentence that says which weights the result is of, and on which cases."""
    if command == "sft":
        return "SFT plays no episodes. `medrl eval` scores its checkpoint beside the baselines."
    if "audit" in summary:
        return f"Scripted strategies played {cases} training cases."
    if is_incomplete(summary):
        reasons = " ".join(summary.get("incomplete", ()))
        return f"The result is incomplete, so it is not the model's score. {reasons}".rstrip()
    if "metrics" not in summary:
        return "The run has no result: " + ("it kept no validated step." if command == "train" else "it did not end.")
    if command != "train":
        return f"The result is of {cases} cases."
    if not summary["step"]:
        return f"The result is of the model before training, on {cases} validation cases. No later step was kept."
    if config["trainer"]["save_freq"] <= 0:
        return f"No checkpoint was saved. The result is of step {summary['step']}, on {cases} validation cases."
    return (
        f"Step {summary['step']} was kept, for the highest {config['best_by']} on {cases} validation cases. "
        "That choice flatters it, so publish the test split."
    )


def _direction(change: Difference) -> str:
    low, high = change.estimate["low"], change.estimate["high"]
    if low is None or high is None:  # All cases moved alike, or they are few.
        unanimous = change.pairs >= _CASES_FOR_A_SIGN_TEST and change.pairs in (change.higher, change.lower)
        low = high = change.estimate["mean"] * unanimous
    return "above" if low > 0 else "below" if high < 0 else "not clearly different from"


def against(metric: str, own: Sequence[Outcome], other: Sequence[Outcome], name: str) -> Iterator[str]:
    if change := differences(scored(own), scored(other), Env.summarize, only=metric).get(metric):
        shown = with_interval(change.estimate, "+")
        yield f"In {metric} it is {_direction(change)} {name}: {shown}, paired over {change.pairs} cases."


def against_baselines(
    metric: str, summary: Mapping[str, Any], own: Sequence[Outcome], played: Mapping[str, Sequence[Outcome]]
) -> str:
    if is_incomplete(summary):
        return "It is not compared with the baselines. Remove the cause, and evaluate again."
    means = {name: found[metric] for name, found in summary.get("baselines", {}).items() if metric in found}
    if not means or metric not in summary["metrics"]:
        return (
            "No baseline was played, so nothing shows whether this beats a model that ignores the case. A task's "
            "`strategies` give them, and are fitted on data.train_files."
        )
    best = max(means, key=means.__getitem__)
    name, mean = f"the best baseline, {best}, at {number(means[best])}", summary["metrics"][metric]["mean"]
    return next(against(metric, own, played.get(best, ()), name), f"Its {metric} is {number(mean)}, beside {name}.")


def audit_verdict(passed: bool) -> str:
    return (
        f"The reward {'passes' if passed else 'FAILS'} the audit. The oracle must come first, and each strategy's "
        "share of its lead over the blind guess must keep to the limit in the table."
    )
