"""Read a run's metrics as curves over its steps."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from verl_ext.reporting.faults import metric_lines
from verl_ext.task import Display

MAX_POINTS = 400
_SPLITS = ("train/", "val/")
_TRAINER = (
    *("actor/loss", "actor/grad_norm", "actor/entropy", "actor/kl_loss", "actor/log_prob_gap_max", "critic/vf_loss"),
    *("response_length/mean", "perf/throughput", "timing_s/step", "actor/perf/max_memory_allocated_gb"),
)
_TRAINING_METRICS = (
    *("episodes", "failed", "flat_groups", "dropped_episodes"),
    *("lr", "mfu", "grad_norm", "global_tokens", "total_tokens(B)"),
)
_DUPLICATES = ("train/mean_reward",)
_COUNTS = ("stop/", "reward/", "dropped_episodes")
"""A metric with one of these prefixes is 0 in a step that does not log it."""


def section_of(name: str, displays: Sequence[Display]) -> str:
    if name in ("reward", "loss") or name.startswith("reward/"):
        return "Reward" if name != "loss" else "Training"
    if name.startswith("stop/"):
        return "How episodes ended"
    for title, marks in (each for display in displays for each in display.sections.items()):
        if any(mark in name for mark in marks):
            return title
    return "Training" if name in (*_TRAINER, *_TRAINING_METRICS) else "Metrics"


def read_curves(file: Path, stacked: Iterable[str]) -> tuple[dict[str, dict[str, Any]], int]:
    """Return each metric's curves by split, with its NaN steps, and the most steps that one point averages."""
    found: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))
    curves: dict[str, dict[str, Any]] = defaultdict(dict)
    for line in metric_lines(file):
        for key, value in line.items():
            if not (key.startswith(_SPLITS) or key in _TRAINER):
                continue
            if value is None:
                curves[key if key in _TRAINER else key.split("/", 1)[1]].setdefault("nan", []).append(line["step"])
            elif isinstance(value, int | float):
                found[key][0].append(line["step"])
                found[key][1].append(value)
    widest = 1
    for key in (key for key in found if key not in _DUPLICATES):
        steps, values = map(np.array, found[key])
        split, name = ("train", key) if key in _TRAINER else key.split("/", 1)
        if name.startswith((*_COUNTS, *stacked)) and f"{split}/episodes" in found:
            played = np.union1d(found[f"{split}/episodes"][0], steps)
            steps, values = played, np.bincount(np.searchsorted(played, steps), values, len(played))
        width = -(-len(steps) // MAX_POINTS)
        widest, starts = max(widest, width), np.arange(0, len(steps), width)
        sizes = np.diff(starts, append=len(steps))
        means = [float(f"{value:.5g}") for value in np.add.reduceat(values, starts) / sizes]
        curves[name][split] = {"x": steps[starts + sizes - 1].tolist(), "y": means}
    return curves, widest
