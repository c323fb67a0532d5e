"""Write the report of a run that has ended, and tell the user of its faults and its last checkpoint."""

import errno
import os
import tempfile
from pathlib import Path

from envs.core.errors import UserError
from verl_ext.reporting.console import printable
from verl_ext.reporting.faults import training_faults
from verl_ext.reporting.page.build import REPORT, write_report
from verl_ext.runs import checkpoints
from verl_ext.runs.run_folder import read_run

_PROBE_BYTES = 2**20


def write_run_report(folder: Path) -> None:
    """Write the run's HTML report. A failure is only a warning, since the run itself has succeeded."""
    try:
        write_report([folder], folder / REPORT)
    except Exception as error:
        print(printable(f"Warning: {REPORT} could not be written: {type(error).__name__}: {error}"))
    else:
        print(printable(f"Report: {folder / REPORT}"))


def warn_of_faults(folder: Path, step: int | None = None) -> None:
    try:
        faults = training_faults(folder, step)
    except UserError as error:
        faults = [f"The run's faults cannot be told: {error}"]
    for fault in faults:
        print(printable(f"Warning: {fault}"))


def disk_is_full(folder: Path) -> bool:
    """Return whether a test write finds no room. Free space hides quotas, and torch's error names no cause."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            for _ in range(2):  # The first write may be cut short without an error.
                probe.write(bytes(_PROBE_BYTES))
            os.fsync(probe.fileno())
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return False


def describe_checkpoints(folder: Path) -> str:
    """Remove any half-written checkpoint, which frees a full disk, and describe the checkpoints that remain."""
    checkpoints.discard_unfinished(folder)
    diverged = sorted(folder.glob("checkpoints/diverged_step_*"))
    aside = "".join(f"The weights that gave no finite gradient are in {each}\n" for each in diverged)
    if (progress := checkpoints.latest(folder)) is None:
        return f"{aside}No {'other ' * bool(aside)}checkpoint had been saved."
    saved = f"{aside}The checkpoint of step {progress.step}"
    if problem := checkpoints.damage(folder, progress.step, read=False):
        return f"{saved} is not whole: {problem}"
    return f"{saved} is whole. To go on: medrl {read_run(folder)['command']} run_dir={folder}"
