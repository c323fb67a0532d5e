"""The environment variables that put a run's processes on the CPU platform."""

from importlib.util import find_spec
from pathlib import Path

CORES_VARIABLE = "MEDRL_CORES"
SCRATCH_VARIABLE = "MEDRL_SCRATCH"
REPEATABLE_VARIABLE = "MEDRL_REPEATABLE"
OVERLAP_VARIABLE = "MEDRL_OVERLAP"
"""The variable that is set where engines may sample while the trainer computes."""

# By default glibc gives every large tensor fresh pages from the kernel, and faulting them in takes a third of a step.
# These keep freed memory in one heap, for all threads, on huge pages.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
_JEMALLOC = "dirty_decay_ms:-1,muzzy_decay_ms:-1,narenas:1,oversize_threshold:0,thp:always,lg_extent_max_active_fit:64"
"""The same settings for jemalloc. The last lets a small tensor take part of a large free block."""


def jemalloc_variables() -> dict[str, str]:
    """Return the variables that load the jemalloc in Ray's package, or none on a platform where Ray ships none.

    glibc cannot reuse many of the gaps between aligned tensors, so its heap grows to half as much again as is in use.
    """
    ray = find_spec("ray")
    library = Path(str(ray and ray.origin)).parent / "core" / "libjemalloc.so"
    if not library.is_file() or {" ", ":"} & set(str(library)):  # LD_PRELOAD is split at these.
        return {}
    return {"LD_PRELOAD": str(library), "MALLOC_CONF": _JEMALLOC}


def logical_gpus(ranks: int) -> dict[str, str]:
    """Name a logical GPU for each rank, as Ray requires. The names match no real GPU, so CUDA finds none."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(str(1000 + rank) for rank in range(ranks))}


def cpu_variables(ranks: int, cores: int, keep_freed_memory: bool = True) -> dict[str, str]:
    return {
        "VERL_PLATFORM": "cpu",
        "VERL_USE_EXTERNAL_MODULES": "verl_ext.cpu.platform",
        "OMP_NUM_THREADS": str(max(1, cores // ranks)),
        "RAY_worker_niceness": "0",  # Or Ray's housekeeping holds up the threads that do the arithmetic.
        CORES_VARIABLE: str(cores),
        **(ALLOCATOR if keep_freed_memory else {}),
    }
