"""The environment variables of a run's processes. Ray and veRL read most of them when they are imported."""

import os
from pathlib import Path

from omegaconf import DictConfig

from verl_ext.cpu.environment import (
    ALLOCATOR,
    OVERLAP_VARIABLE,
    REPEATABLE_VARIABLE,
    SCRATCH_VARIABLE,
    cpu_variables,
    jemalloc_variables,
    logical_gpus,
)
from verl_ext.planning.hardware import cluster_address, computes_on_cpu, core_count, nodes_for, working
from verl_ext.planning.placement import trainers_placement
from verl_ext.settings.backends import capabilities
from verl_ext.settings.sections import Stage, is_asynchronous

FORWARDED = "MEDRL_FORWARDED"
"""The variable that lists the names of the variables that a cluster's workers need."""
NO_TELEMETRY = {"RAY_USAGE_STATS_ENABLED": "0", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
ON_LOOPBACK = {
    "RAY_AUTH_MODE": "token",
    # Despite its name, this is what keeps Ray on the loopback address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
}
_NO_IDLE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
# Weights & Biases would upload all that is printed, and a traceback can quote a patient.
_WANDB_METRICS_ONLY = {"WANDB_CONSOLE": "off", "WANDB_DISABLE_CODE": "true", "WANDB_ERROR_REPORTING": "false"}


def platform_variables(config: DictConfig, ranks: int, cores: int) -> dict[str, str]:
    # QLoRA unpacks every layer in every pass. A heap that never shrinks fragments, and takes back what the 4 bits save.
    on_cpu = cpu_variables(ranks, cores, keep_freed_memory=not config.qlora) if computes_on_cpu(config) else {}
    return {"VERL_ENGINE_VENDOR": "medrl"} | on_cpu


def process_variables(config: DictConfig, stage: Stage, scratch: Path, run_id: str) -> list[dict[str, str]]:
    """Return the environment of each process to start: the driver of an RL run, or the ranks of an SFT run."""
    ranks = (config.sft if stage == "sft" else config).trainer.n_gpus_per_node
    joins = stage == "train" and cluster_address()
    cores = min(node.cores for node in working(nodes_for(stage))) if joins else core_count()
    ours = NO_TELEMETRY | platform_variables(config, ranks, cores)
    ours |= capabilities(config).environment() | _repeatable(config)
    ours |= {OVERLAP_VARIABLE: "1"} if stage == "train" and is_asynchronous(config) else {}
    ours |= {
        SCRATCH_VARIABLE: str(scratch),
        "HF_HUB_OFFLINE": "1",  # The command has fetched every model already.
        "PYTHONSAFEPATH": "1",
        "PYTHONUNBUFFERED": "1",
        "TQ_NUM_THREADS": "1",  # TransferQueue moves little, and warns at every call if this exceeds the cores.
        "TRANSFER_QUEUE_ENABLE": "1" if stage == "train" else "0",
    }
    inherited = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE", "LOCAL_RANK")}
    common = _WANDB_METRICS_ONLY | {"WANDB_RUN_ID": run_id, "WANDB_RESUME": "allow"} | inherited | ours
    common["RAY_COLOR_PREFIX"] = "0"
    if joins:
        return [common | {FORWARDED: " ".join(ours)}]
    # A cluster's nodes may have the library elsewhere, and a user's own preloaded library must stay.
    if ALLOCATOR.keys() <= ours.keys() and "LD_PRELOAD" not in os.environ:
        common = jemalloc_variables() | common
    gpus = trainers_placement(config).gpus if stage == "train" else ranks
    common |= ON_LOOPBACK | _NO_IDLE_WORKERS | (logical_gpus(gpus) if config.hardware == "cpu" else {})
    # torch's usual meeting point is a TCP store, which listens on every interface.
    common["DIST_INIT_METHOD"] = f"file://{scratch}/rendezvous"
    if stage == "train":
        return [common]
    ranked = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    return [common | ranked | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _repeatable(config: DictConfig) -> dict[str, str]:
    """Return the variables of the repeatable mode. veRL's entry point sets the last three for `full_determinism`."""
    if not config.repeatable:
        return {}
    return {REPEATABLE_VARIABLE: "1", "PYTHONHASHSEED": "0", "VERL_FULL_DETERMINISM": "1", "VLLM_BATCH_INVARIANT": "1"}
