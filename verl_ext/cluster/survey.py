"""A description of every node of the cluster at RAY_ADDRESS: `python -m verl_ext.cluster.survey FILE [PATH...]`.

It is a process of its own, because Ray would try a wrong address for many minutes, and print as it does.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from verl_ext.compat.ray_patches import free_resources
from verl_ext.planning.hardware import CARD_QUERY, PACKAGES


def _describe_node(paths: list[str], query: list[str], packages: tuple[str, ...]) -> dict[str, Any]:
    """Describe this node. Ray sends this function whole, so it also runs on a node that lacks MedRL."""
    try:
        cards = subprocess.run(query, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        cards = ""
    return {
        "cards": cards,
        "cores": len(os.sched_getaffinity(0)),
        "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "packages": [name for name in packages if importlib.util.find_spec(name)],
        "unseen": [path for path in paths if not os.access(path, os.R_OK)],
    }


def survey(paths: list[str]) -> list[dict[str, Any]]:
    ray.init(log_to_driver=False)
    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeManagerAddress"])
    free, describe = free_resources(), ray.remote(num_cpus=0)(_describe_node)
    on_each = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    asked = [describe.options(scheduling_strategy=each).remote(paths, CARD_QUERY, PACKAGES) for each in on_each]
    return [
        {"address": node["NodeManagerAddress"], "total": node["Resources"], "free": free.get(node["NodeID"], {})} | seen
        for node, seen in zip(nodes, ray.get(asked), strict=True)
    ]


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(survey(sys.argv[2:])))
