"""The environment variables of a run's processes. Ray and veRL read most of them when they are imported."""

import os
from pathlib import Path

from omegaconf import DictConfig

from verl_ext.cpu.environment import SCRATCH_VARIABLE, cpu_variables
from verl_ext.settings.compose import Stage

PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_AUTH_MODE": "token",
    # Despite its name, this is what keeps Ray on the loopback address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_NO_IDLE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


def platform_variables(config: DictConfig, ranks: int) -> dict[str, str]:
    return {"VERL_ENGINE_VENDOR": "medrl"} | (cpu_variables(ranks) if config.hardware == "cpu" else {})


def process_variables(config: DictConfig, stage: Stage, scratch: Path) -> list[dict[str, str]]:
    """One environment for each process to start: the driver of an RL run, or the ranks of an SFT run."""
    ranks = (config.sft if stage == "sft" else config).trainer.n_gpus_per_node
    inherited = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE", "LOCAL_RANK")}
    common = inherited | PRIVATE | _NO_IDLE_WORKERS | platform_variables(config, ranks)
    common |= {
        SCRATCH_VARIABLE: str(scratch),
        # torch's usual meeting point is a TCP store, which listens on every interface.
        "DIST_INIT_METHOD": f"file://{scratch}/rendezvous",
        "HF_HUB_OFFLINE": "1",  # The command has fetched every model already.
        "PYTHONSAFEPATH": "1",
        "PYTHONUNBUFFERED": "1",
        "RAY_COLOR_PREFIX": "0",
        "TQ_NUM_THREADS": "1",  # TransferQueue moves little, and warns at every call if this exceeds the cores.
    }
    if stage == "train":
        return [common]
    ranked = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    return [common | ranked | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
