"""What this machine has."""

import math
import os
import shutil
import subprocess
from pathlib import Path

from envs.core.errors import UserError


def gpu_count() -> int:
    """Asks nvidia-smi, because importing torch takes seconds."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1") or shutil.which("nvidia-smi") is None:
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, check=False)
    present = sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
    return present if visible is None else min(present, len(visible.split(",")))


def core_count() -> int:
    """The cores that a run may use: OMP_NUM_THREADS, or else all that affinity and the container's quota allow."""
    if threads := os.environ.get("OMP_NUM_THREADS"):
        if not threads.isdecimal() or int(threads) < 1:
            raise UserError(f"OMP_NUM_THREADS={threads} must be a positive whole number.")
        return int(threads)
    cores = len(os.sched_getaffinity(0))
    limit = Path("/sys/fs/cgroup/cpu.max")
    if limit.exists():
        quota, period = limit.read_text().split()
        if quota != "max":
            return min(cores, math.ceil(int(quota) / int(period)))
    return cores
