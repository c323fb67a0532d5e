"""Turning a placement into Ray's terms."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy
from verl.single_controller.ray.base import RayResourcePool, split_resource_pool
from verl.utils.device import get_device_name

from verl_ext.planning.placement import Service


def pools(service: Service, trainers: RayResourcePool) -> list[RayResourcePool]:
    """One for each replica."""
    size = service.tensor_parallel
    if service.own:
        own = [RayResourcePool([size], max_colocate_count=1, name_prefix=f"own{gpus.start}") for gpus in service.gpus]
        for pool in own:  # Left to veRL's replica, its GPUs could lie on several nodes.
            pool.get_placement_groups("STRICT_PACK", device_name=get_device_name())
        return own
    parts = split_resource_pool(trainers, size)
    return [parts[gpus.start // size] for gpus in service.gpus]


def on_gpu(pool: RayResourcePool) -> dict[str, Any]:
    """The options of an actor that takes a slot on a pool's first GPU."""
    group, bundle = divmod(int(getattr(pool, "start_bundle_index", 0)), pool.store[0])
    groups = pool.get_placement_groups(device_name=get_device_name())
    strategy = PlacementGroupSchedulingStrategy(groups[group], bundle)
    return {"num_cpus": 0, "num_gpus": 1 / pool.max_colocate_count, "scheduling_strategy": strategy}


def on_cpu(replica: int) -> dict[str, Any]:
    """The options of an actor that needs no GPU. Replicas take turns on the nodes whose files have been checked."""
    # Ray would ignore a soft affinity of an actor that reserves nothing.
    nodes = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU"))
    return {
        "num_cpus": 0,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(nodes[replica % len(nodes)], soft=False),
    }
