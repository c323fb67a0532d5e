"""These environment variables put a run's processes on the CPU platform."""

CORES_VARIABLE = "MEDRL_CORES"
SCRATCH_VARIABLE = "MEDRL_SCRATCH"
REPEATABLE_VARIABLE = "MEDRL_REPEATABLE"
OVERLAP_VARIABLE = "MEDRL_OVERLAP"
"""This is set where engines may sample while the trainer computes."""

# By default glibc gives every large tensor fresh pages from the kernel, and faulting them in takes a third of a step.
# These keep freed memory in one heap, for all threads, on huge pages.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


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
