"""Find what went wrong in a training run from its metrics. The console, the report and an export all show it."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, variance
from typing import Any

from envs.core.errors import UserError
from verl_ext.reporting.flat_groups import Line, compares_rollouts, findings
from verl_ext.runs.run_folder import METRICS, SUMMARY, read_config, read_run

_MIN_STEPS_TO_COMPARE = 4
_GRADIENTS = ("actor/grad_norm", "critic/grad_norm", "train/grad_norm")
_CUT = "train/cut_short"
_SCORING = ("env.", "roles.", "seed", "data.val_", "data.max_", "actor_rollout_ref.rollout.val_kwargs")


def metric_lines(file: Path) -> Iterator[dict[str, Any]]:
    """Yield each line of a run's metrics. A run that is going on may be writing its last, which is left out."""
    with file.open("rb") as stream:
        for number, raw in enumerate(stream, 1):
            if raw.endswith(b"\n"):
                try:
                    line = json.loads(raw)
                    int(line["step"])
                except (ValueError, KeyError, TypeError) as error:
                    raise UserError(f"{file}, line {number}, is no step. Mend or remove that line.") from error
                yield line


def kept_figures(line: Line, best_by: str = "reward") -> dict[str, Any]:
    """Return the few metrics of a line that are needed to find faults."""
    names = ("step", *_GRADIENTS, "train/flat_groups", _CUT, "train/reward", "val/reward", f"val/{best_by}")
    return {name: line[name] for name in names if name in line}


def training_faults(folder: Path, step: int | None = None) -> list[str]:
    """Return a run's faults, the gravest first. `step` is the checkpoint in question: by default the one kept."""
    if not (folder / METRICS).exists():
        return []
    config = read_config(folder)
    lines = [kept_figures(line, config["best_by"]) for line in metric_lines(folder / METRICS)]
    if step is None and (folder / SUMMARY).exists():
        step = read_summary(folder).get("step")
    found = list(_not_finite(lines))
    if read_run(folder)["command"] != "sft":
        found += _cut_short(lines)
        found += rescorings(folder) or _below_start(lines, config["best_by"], step)
        if compares_rollouts(config):
            found += [each.text for each in findings(folder, scored_alike(folder, lines))]
    return found


def scored_alike(folder: Path, lines: Sequence[Line]) -> list[Line]:
    """Return the lines since the scoring was last changed."""
    changed = max((step for step, _ in _rescored(folder)), default=-1)
    return [line for line in lines if line["step"] > changed]


def rescorings(folder: Path) -> list[str]:
    """Describe each forced resume that changed the scoring or the cases. Earlier scores are then not comparable."""
    return [
        f"The scoring was changed after step {step}, so figures from before and after cannot be compared: "
        f"{', '.join(keys)}."
        for step, keys in _rescored(folder)
    ]


def _rescored(folder: Path) -> Iterator[tuple[int, list[str]]]:
    for resume in read_run(folder).get("resumed", ()):
        if resume["step"] and (keys := [text.split()[0] for text in resume["forced"] if text.startswith(_SCORING)]):
            yield resume["step"], keys


def read_summary(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / SUMMARY).read_text())) if (folder / SUMMARY).exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder / SUMMARY} is damaged.") from error


def _not_finite(lines: Sequence[Line]) -> Iterator[str]:
    trained = [line for line in lines if any(name in line for name in _GRADIENTS)]
    if steps := [line["step"] for line in trained if any(line.get(name, 0) is None for name in _GRADIENTS)]:
        lasting = steps[-1] == trained[-1]["step"]
        yield (
            f"{'The run diverged: the' if lasting else 'The'} gradient was NaN or infinite in {len(steps)} of "
            f"{len(trained)} steps, first in step {steps[0]}. Those updates were skipped."
            + f" Trust no result from step {max(1, steps[0] - 1)} on, and lower the learning rate."
            * lasting
        )


def _cut_short(lines: Sequence[Line]) -> Iterator[str]:
    shares = [line[_CUT] for line in lines if _CUT in line][-_MIN_STEPS_TO_COMPARE:]
    if shares and (share := fmean(shares)) > 0.5:
        yield (
            f"A limit on tokens cut the policy short in {share:.0%} of the last steps' episodes, so the rewards and "
            "validation scores are the limit's more than the model's. Raise the policy's roles.NAME.max_tokens and "
            "data.max_response_length, or warm-start a model that never ends its replies."
        )


def _below_start(lines: Sequence[Line], best_by: str, kept: int | None) -> Iterator[str]:
    scores = {line["step"]: line[key] for line in lines if line.get(key := f"val/{best_by}") is not None}
    if 0 in scores and len(scores) > 1:
        start, last = scores[0], max(scores)
        if scores[last] < start:
            yield (
                f"The run ended below its start: validation {best_by} was {start:.3f} before training, and "
                f"{scores[last]:.3f} after step {last}."
            )
        if kept in scores and scores[kept] < start:
            yield f"The model of step {kept} is worse than the one that training began with, at {scores[kept]:.3f}."
        return
    # Without both validations, compare training rewards. They are of different cases, so noise is allowed for.
    rewards = [line["train/reward"] for line in lines if line.get("train/reward") is not None]
    if (count := len(rewards) // 3) >= _MIN_STEPS_TO_COMPARE:
        early, late = rewards[:count], rewards[-count:]
        if fmean(early) - fmean(late) > 2 * math.sqrt((variance(early) + variance(late)) / count):
            yield (
                f"The run ended below its start: the training reward was {fmean(early):.3f} in its first {count} "
                f"steps, and {fmean(late):.3f} in its last {count}."
            )
