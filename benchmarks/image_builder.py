"""The memory and the cores that a build of many images takes."""

import csv
import resource
import shutil
import time
from itertools import cycle, islice
from pathlib import Path

from benchmarks.measure import peak_memory_gb
from benchmarks.trainers import MEDRL

_IMAGES = 20_000


def build(breast_us: Path, folder: Path) -> dict[str, float]:
    """The real images and boxes, copied under new names until there are enough."""
    with (breast_us / "boxes.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["region"] == "tumor"]
    with (folder / "boxes.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        for number, row in enumerate(islice(cycle(rows), _IMAGES)):
            shutil.copyfile(breast_us / row["image"], folder / f"{number}.jpg")
            table.writerow(row | {"image": f"{number}.jpg"})

    began, busy = time.perf_counter(), _processor_seconds()
    command = [*MEDRL, "data", "boxes", "--data_path", str(folder), "--output_dir", str(folder / "built")]
    memory = peak_memory_gb(command, folder / "console.log")
    seconds = time.perf_counter() - began
    return {
        "images": _IMAGES,
        "seconds": seconds,
        "peak_memory_gb": memory,
        "cores_in_use": (_processor_seconds() - busy) / seconds,
        "written_gb": sum(file.stat().st_size for file in (folder / "built").iterdir()) / 1e9,
    }


def _processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
