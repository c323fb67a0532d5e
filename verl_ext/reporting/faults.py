"""Find what went wrong in a training run from its metrics. The console, the report and an export all show it."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean, variance
from typing import Any

from envs.core.errors import UserError
from verl_ext.runs.run_folder import METRICS, SUMMARY, read_config, read_run

FLAT_STEPS = 5
"""A collapse is so many steps in a row with flat groups, whose rollouts all earn the same reward."""
_FLAT_SHARE, _MIN_STEPS_TO_COMPARE, _MAX_COLLAPSES = 0.95, 4, 2
_GRADIENTS = ("actor/grad_norm", "critic/grad_norm", "train/grad_norm")
_SCORING = ("env.", "roles.", "seed", "data.val_", "data.max_", "actor_rollout_ref.rollout.val_kwargs")
_LEARNING_FROM_FLAT_GROUPS = ("gae", "reinforce_plus_plus", "brpo", "apo")

Line = Mapping[str, Any]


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
    names = ("step", *_GRADIENTS, "train/flat_groups", "train/reward", "val/reward", f"val/{best_by}")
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
        found += rescorings(folder) or _below_start(lines, config["best_by"], step)
        found += collapses(lines)[:_MAX_COLLAPSES] if compares_rollouts(config) else []
    return found


def rescorings(folder: Path) -> list[str]:
    """Describe each forced resume that changed the scoring or the cases. Earlier scores are then not comparable."""
    return [
        f"The scoring was changed after step {resume['step']}, so figures from before and after cannot be compared: "
        f"{', '.join(keys)}."
        for resume in read_run(folder).get("resumed", ())
        if resume["step"] and (keys := [text.split()[0] for text in resume["forced"] if text.startswith(_SCORING)])
    ]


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


def compares_rollouts(config: Any) -> bool:
    """Return whether a run learns only from differences between the rollouts of a case."""
    in_groups = config["algorithm"]["adv_estimator"] not in _LEARNING_FROM_FLAT_GROUPS
    return bool(in_groups and config["actor_rollout_ref"]["rollout"]["n"] > 1)


def collapses(lines: Sequence[Line]) -> list[str]:
    """Describe each long stretch of steps whose groups were flat."""
    trained = [line for line in lines if line.get("train/reward") is not None]
    stretches = groupby(trained, lambda line: line.get("train/flat_groups", 0) >= _FLAT_SHARE)
    found = []
    for steps in (list(steps) for flat, steps in stretches if flat):
        if len(steps) >= FLAT_STEPS:
            first, level = trained[0]["train/reward"], fmean(line["train/reward"] for line in steps)
            found.append(
                f"Collapse: from step {steps[0]['step']} to {steps[-1]['step']}, a case's rollouts all earned the "
                f"same, so nothing was learnt. The reward was {level:.3f}, against {first:.3f} in the first step. "
                + "Unless that is the most that can be earned, try" * (level > first)
                + "Try" * (level <= first)
                + " a lower learning rate, a warm-up, more rollouts or cases a step, a KL term, or a warm start by SFT."
            )
    return found
