"""Seconds a step, synchronous and asynchronous, when the reward waits for a judge with a long tail.

A run with an instant judge gives a step's compute. The judge's delays are then the quantiles of a log-normal
distribution, scaled so that the slowest of each batch takes that long. Both modes get the same delays.
"""

import math
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import peak_memory_gb
from benchmarks.trainers import MEDRL, task_overrides
from benchmarks.workloads import MODEL, STEPS, WORKLOADS, prompts
from verl_ext.runs.run_folder import METRICS, read_lines

NAME, TIMED_STEPS = "slow_judge", 20
_SIGMA = 1.0


def delays(count: int, slowest: float, batch: int) -> list[float]:
    """Return the delays of one batch's episodes, in a random order."""
    normal = statistics.NormalDist(0, _SIGMA)
    points = [normal.inv_cdf((place + 0.5) / count) for place in range(count)]
    return random.Random(batch).sample([slowest * math.exp(point - points[-1]) for point in points], count)


@contextmanager
def _judge() -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.mock_api", "as_asked"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline() if server.stdout else '')}/v1"
        finally:
            server.terminate()


def _step_seconds(texts: list[str], folder: Path, url: str, steps: int, slowest: float, *changes: str) -> list[float]:
    work = WORKLOADS[NAME]
    waits = [each for batch in range(steps) for each in delays(work.prompts * work.rollouts, slowest, batch)]
    by_case = [{"delays": waits[start : start + work.rollouts]} for start in range(0, len(waits), work.rollouts)]
    folder.mkdir()
    overrides = [
        *task_overrides(NAME, texts[: len(by_case)], folder, by_case),
        *(f"model={MODEL}", f"trainer.total_training_steps={steps}"),
        f"+roles.judge={{kind:api,url:'{url}',model:mock,concurrency:256}}",
        "savings.reuse_greedy_replies=false",
    ]
    peak_memory_gb([*MEDRL, "train", *overrides, *changes], folder / "console.log")
    lines = read_lines(folder / "run" / METRICS)
    if any(line["train/failed"] or line["train/flat_groups"] for line in lines):
        raise RuntimeError("An episode failed or a group had equal rewards, so part of the work was skipped")
    for key in ("step", "gen", "old_log_prob", "update_actor", "update_weights"):
        print(f"  {folder.name:<8}{key:<15}", *(f"{line[f'timing_s/{key}']:.1f}" for line in lines), flush=True)
    return [line["timing_s/step"] for line in lines]


def measure(medec: Path, folder: Path) -> dict[str, float]:
    """The means are of whole runs, so the asynchronous one includes filling and emptying its pipeline."""
    texts = prompts(WORKLOADS[NAME], medec, TIMED_STEPS)
    with _judge() as url:
        compute = statistics.median(_step_seconds(texts, folder / "instant", url, STEPS, 0)[1:])
        modes = {"sync": "sync", "async": "separate_async"}
        return {"compute": compute} | {
            name: statistics.fmean(
                _step_seconds(texts, folder / name, url, TIMED_STEPS, compute, f"trainer.v1.trainer_mode={mode}")
            )
            for name, mode in modes.items()
        }
