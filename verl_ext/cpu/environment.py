"""The environment variables that put a run's processes on the CPU platform."""

from verl_ext.settings.hardware import core_count

CORES_VARIABLE = "MEDRL_CORES"
SCRATCH_VARIABLE = "MEDRL_SCRATCH"

# By default glibc gives every large tensor fresh pages from the kernel, and faulting them in is slow.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}


def cpu_variables(ranks: int) -> dict[str, str]:
    cores = core_count()
    return {
        "VERL_PLATFORM": "cpu",
        "VERL_USE_EXTERNAL_MODULES": "verl_ext.cpu.platform",
        # Ray wants a name for each logical GPU. These name no real one, so CUDA finds none.
        "CUDA_VISIBLE_DEVICES": ",".join(str(1000 + rank) for rank in range(ranks)),
        "OMP_NUM_THREADS": str(max(1, cores // ranks)),
        CORES_VARIABLE: str(cores),
        **ALLOCATOR,
    }
