"""Run the parts of the GPU check in turn, within its time limit, and report their results."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tabulate import tabulate

from verl_ext.gpu_check.common import Result
from verl_ext.planning.environment import NO_TELEMETRY
from verl_ext.planning.hardware import this_machine
from verl_ext.runs.run_folder import read_lines, write_json

# Each part has a share of the time limit, which the parts before it must leave unused.
PARTS = {
    ("text", "model"): 0.05,
    ("text", "update"): 0.15,
    ("text", "training"): 0.2,
    ("text", "qlora"): 0.15,
    ("vision", "model"): 0.05,
    ("vision", "update"): 0.1,
    ("vision", "training"): 0.2,
}


def _variables(tiny: bool) -> dict[str, str]:
    """Return a part's environment: the first visible GPU, and a path on which Ray finds this code even uninstalled."""
    paths = [Path(__file__).parents[2], *map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
    return os.environ | NO_TELEMETRY | {
        "CUDA_VISIBLE_DEVICES": "" if tiny else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "PYTHONPATH": os.pathsep.join(str(path.resolve()) for path in paths),
        "HF_HUB_OFFLINE": "1",
        "RAY_ADDRESS": "local",
    }  # fmt: skip


def run_part(kind: str, part: str, folder: Path, tiny: bool, seconds: float, log: Path) -> list[dict[str, Any]]:
    command = [sys.executable, "-P", "-m", "verl_ext.gpu_check.part", part, kind, str(folder), *["tiny"] * tiny]
    with log.open("a") as output:
        print(f"--- {kind} {part}", file=output, flush=True)
        process = subprocess.Popen(command, env=_variables(tiny), stdout=output, stderr=output, start_new_session=True)
        try:
            cause = f"its process ended with status {status}" if (status := process.wait(seconds)) else None
        except subprocess.TimeoutExpired:
            cause = f"it was stopped after {seconds:.0f} s. A higher --minutes gives it longer"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        file = folder / f"{kind}-{part}.jsonl"
        results = read_lines(file) if file.exists() else []
        if cause:
            results.append(asdict(Result("the rest", "failed", cause)))
        if (train_log := folder / f"{kind}-{part}/train.log").exists():
            with train_log.open(errors="replace") as text:
                shutil.copyfileobj(text, output)
    return [{"part": f"{kind} {part}", **result} for result in results]


def main() -> int:
    parser = argparse.ArgumentParser("python -m verl_ext.gpu_check", description="Check MedRL on this machine's GPU.")
    parser.add_argument("--tiny", action="store_true", help="run the same code on the CPU, with tiny models")
    parser.add_argument(
        "--output", type=Path, default=Path("gpu-check.json"), help="the results; a .log goes beside it"
    )
    parser.add_argument("--minutes", type=float, default=7.75, help="the time limit (default: %(default)s)")
    options, began = parser.parse_args(), time.monotonic()
    if not options.tiny and not this_machine().has_cards:
        parser.error("nvidia-smi lists no visible GPU. --tiny runs the same code on the CPU.")
    log, limit = options.output.with_name(f"{options.output.stem}.log"), 60 * options.minutes
    results: list[dict[str, Any]] = []
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text("")
        write_json(options.output, {"results": results})
    except OSError as error:
        parser.error(f"Cannot write {options.output}: {error}")
    with tempfile.TemporaryDirectory(prefix="medrl-", ignore_cleanup_errors=True) as folder:
        for number, (kind, part) in enumerate(PARTS):
            print(f"{time.monotonic() - began:4.0f} s  {kind} {part}", flush=True)
            seconds = limit * (1 - sum(list(PARTS.values())[number + 1 :])) - (time.monotonic() - began)
            results += run_part(kind, part, Path(folder), options.tiny, max(0, seconds), log)
            passed = all(result["status"] != "failed" for result in results)
            summary = {"tiny": options.tiny, "seconds": time.monotonic() - began, "results": results}
            write_json(options.output, {"passed": passed and number + 1 == len(PARTS), **summary})
    columns = ["part", "check", "measured", "expected", "status"]
    rows = [[each[name] for name in columns] for each in results]
    print(tabulate(rows, columns, maxcolwidths=[None, 34, 56, 22, None]))
    missed = sum(each["status"] == "missed" for each in results)
    verdict = ("Passed" if passed else "Failed") + f", and {missed} target(s) of speed or memory missed," * bool(missed)
    print(f"{verdict} in {time.monotonic() - began:.0f} s. See {options.output} and {log}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
