"""Large inputs: builds of many rows, and the report of many episodes."""

import csv
import json
import random
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

from benchmarks.measure import peak_memory_gb
from benchmarks.trainers import MEDRL
from verl_ext.runs.run_folder import INTERACTIONS, METRICS, SUMMARY, append_lines, read_lines, write_json

_WORDS = [f"{start}{end}" for start in ("car", "neu", "hep", "pul", "ren", "ost", "der", "gas") for end in range(400)]
_EPISODES, _A_STEP = 100_000, 100


def _sentence(rng: random.Random) -> str:
    return f"The {' '.join(rng.choices(_WORDS, k=7))}."


_ROWS: dict[str, Callable[[random.Random], dict[str, str]]] = {
    "consultation": lambda rng: {
        "complaint": _sentence(rng),
        "facts": " ".join(["I have a fever.", *(_sentence(rng) for _ in range(3))]),
        "diagnosis": rng.choice(_WORDS),
    },
    "notes": lambda rng: {"note": " ".join(_sentence(rng) for _ in range(5)), "label": rng.choice("01")},
    "reports": lambda rng: {
        "patient": f"{rng.getrandbits(48):x}",
        "findings": " ".join(["There is no effusion.", *(_sentence(rng) for _ in range(3))]),
        "impression": _sentence(rng),
    },
}


def _timed(folder: Path, *arguments: object) -> tuple[float, float]:
    began = time.perf_counter()
    memory = peak_memory_gb([*MEDRL, *map(str, arguments)], folder / "console.log")
    return time.perf_counter() - began, memory


def builder(source: str, rows: int, folder: Path, *flags: str) -> dict[str, float]:
    """Made-up rows, of which no two are alike: a tenth of them, and then all."""
    found: dict[str, float] = {}
    for count in (rows // 10, rows):
        rng = random.Random(0)
        with (folder / "rows.csv").open("w", newline="") as file:
            table = csv.DictWriter(file, list(_ROWS[source](rng)))
            table.writeheader()
            table.writerows(_ROWS[source](rng) for _ in range(count))
        paths = ("--data_path", file.name, "--output_dir", folder / "built")
        seconds, memory = _timed(folder, "data", source, *paths, *flags)
        found |= {f"seconds_for_{count}": seconds, f"peak_memory_gb_for_{count}": memory}
    return found | {"growth": seconds / found[f"seconds_for_{rows // 10}"]}


def report(data: Path, folder: Path) -> dict[str, float]:
    """An audit's episodes, repeated as a training run's, with 200 figures a step."""
    run = folder / "run"
    _timed(folder, "data", "mtmeddialog", "--data_path", data, "--output_dir", folder / "data")
    played = (f"data.val_files={folder / 'data/val.parquet'}", "split=val")
    _timed(folder, "audit", "experiment=consultation", *played, f"run_dir={run}")
    episodes, steps = read_lines(run / INTERACTIONS), _EPISODES // _A_STEP
    (run / INTERACTIONS).unlink()
    for number, line in enumerate(islice(cycle(episodes), _EPISODES)):
        step = number // _A_STEP + 1
        place = {"step": step, "split": "train"}
        if step <= 10:  # The validations before and after.
            place = {
                "step": steps * (step > 5),
                "split": "val",
                "case": f"{number % 500}",
                "patient": f"{number % 500}",
            }
        append_lines(run / INTERACTIONS, [line | place])
    rng = random.Random(0)
    append_lines(run / METRICS, ({"step": n} | {f"train/{k}": rng.random() for k in range(200)} for n in range(steps)))
    write_json(run / SUMMARY, json.loads((run / SUMMARY).read_text()) | {"step": steps})
    seconds, memory = _timed(folder, "report", run)
    sizes = {
        f"{name}_mb": (run / file).stat().st_size / 1e6
        for name, file in (("log", INTERACTIONS), ("page", "report.html"))
    }
    return {"seconds": seconds, "peak_memory_gb": memory, **sizes}
