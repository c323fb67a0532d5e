"""The GPUs, cores, memory and packages of this machine, or of the cluster's nodes at RAY_ADDRESS."""

import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from omegaconf import DictConfig

from envs.core.errors import UserError

CARD_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
PACKAGES = ("verl_ext", "verl", "vllm", "flash_attn", "torchao", "bitsandbytes", "cupy")
_SURVEY_SECONDS = 120


@dataclass(frozen=True)
class Node:
    address: str
    gpus: int
    """The number of free GPUs. On a cluster without GPUs, Ray's count is of the ranks that a node may take."""
    cpus: float
    """The number of CPUs that Ray counts as free."""
    cores: int
    packages: Sequence[str]
    has_cards: bool
    card_gb: float | None
    """The memory of the node's smallest GPU."""
    busy_gpus: int = 0
    unseen: Sequence[str] = ()
    """The paths given to `survey` that this node cannot see."""
    host_gb: float | None = None


def computes_on_cpu(config: DictConfig) -> bool:
    """Return whether models run on the CPU. `hardware=gpu trainer.device=cpu` rehearses a GPU's set-up there."""
    return "cpu" in (config.hardware, config.trainer.device, config.sft.trainer.device)


def cluster_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS") or "local"
    return None if address == "local" else address


def this_machine() -> Node:
    """Describe this machine. It asks nvidia-smi for the GPUs, because importing torch takes seconds."""
    visible, listing = os.environ.get("CUDA_VISIBLE_DEVICES"), ""
    if visible not in ("", "-1"):
        with suppress(OSError, subprocess.CalledProcessError):
            listing = subprocess.run(CARD_QUERY, capture_output=True, text=True, check=True).stdout
    cards = _cards(listing)
    count = len(cards) if visible is None else min(len(cards), len(visible.split(",")))
    named = [card for card in cards if {*card[:2]} & {*(visible or "").split(",")}]
    packages = [name for name in PACKAGES if importlib.util.find_spec(name)]
    card_gb, host_gb = _smallest(named or cards), psutil.virtual_memory().total / 2**30
    return Node("this machine", count, math.inf, core_count(), packages, count > 0, card_gb, host_gb=host_gb)


def _cards(listing: str) -> list[list[str]]:
    return [fields for line in listing.splitlines() if len(fields := line.replace(" ", "").split(",")) == 3]


def _smallest(cards: list[list[str]]) -> float | None:
    """Return the memory of the smallest GPU in GB. A GPU that shares the host's memory reports none."""
    return min((int(mebibytes) / 1024 for _, _, mebibytes in cards if mebibytes.isdecimal()), default=None)


def nodes_for(stage: str) -> list[Node]:
    """Return the nodes that a command can use. Only `medrl train` joins a cluster."""
    address = cluster_address()
    return _known_nodes(address) if address and stage == "train" else [this_machine()]


def working(nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes on which a model may run: those with GPUs, or all if none has any."""
    return [node for node in nodes if node.gpus or node.busy_gpus] or list(nodes)


@cache
def _known_nodes(address: str) -> list[Node]:
    return survey(address)


def survey(address: str, paths: Sequence[str] = ()) -> list[Node]:
    if "://" in address:
        raise UserError(
            f"RAY_ADDRESS={address} is for submitting jobs: use scripts_exp/ray_submit.sh. On a node of the cluster, "
            "set RAY_ADDRESS=auto, or the head's HOST:6379."
        )
    cluster = f"The Ray cluster at RAY_ADDRESS={address}"
    with tempfile.NamedTemporaryFile("r", prefix="medrl-") as answer:
        command = [sys.executable, "-P", "-m", "verl_ext.cluster.survey", answer.name, *paths]
        try:
            subprocess.run(command, capture_output=True, text=True, check=True, timeout=_SURVEY_SECONDS)
        except subprocess.TimeoutExpired as error:
            raise UserError(f"{cluster} did not answer in {_SURVEY_SECONDS} s. Check the address.") from error
        except subprocess.CalledProcessError as error:
            cause = error.stderr.rpartition("\nTraceback")[2].splitlines()[1:]
            said = " ".join(line for line in cause if not line.startswith(" ")) or error.stderr.strip()
            raise UserError(f"{cluster} cannot be joined: {said[-600:]}") from error
        return list(map(_node, json.load(answer)))


def _node(survey_row: dict[str, Any]) -> Node:
    free, cards = int(survey_row["free"].get("GPU", 0)), _cards(survey_row["cards"])
    return Node(
        survey_row["address"],
        free,
        survey_row["free"].get("CPU", 0),
        max(1, min(survey_row["cores"], int(survey_row["total"].get("CPU", 0)))),
        survey_row["packages"],
        bool(cards),
        _smallest(cards),
        int(survey_row["total"].get("GPU", 0)) - free,
        survey_row["unseen"],
        survey_row["memory"] / 2**30,
    )


def core_count() -> int:
    """Return the cores that a run may use: OMP_NUM_THREADS, or all that affinity and the container's quota allow."""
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
