"""The Ray resource pools and actor options for a service's planned placement."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy
from verl.single_controller.ray.base import RayResourcePool, split_resource_pool
from verl.utils.device import get_device_name

from verl_ext.planning.placement import Service


def pools(service: Service, trainers: RayResourcePool) -> list[RayResourcePool]:
    """Return a resource pool for each replica of a service: GPUs of its own, or a slice of the trainer's."""
    size = service.tensor_parallel
    if service.own:
        own = [RayResourcePool([size], max_colocate_count=1, name_prefix=f"own{gpus.start}") for gpus in service.gpus]
        for pool in own:  # Left to veRL's replica, its GPUs could lie on several nodes.
            pool.get_placement_groups("STRICT_PACK", device_name=get_device_name())
        return own
    parts = split_resource_pool(trainers, size)
    return [parts[gpus.start // size] for gpus in service.gpus]


def on_gpu(pool: RayResourcePool) -> dict[str, Any]:
    """Return the Ray options of an actor that takes a slot on the pool's first GPU."""
    group, bundle = divmod(int(getattr(pool, "start_bundle_index", 0)), pool.store[0])
    groups = pool.get_placement_groups(device_name=get_device_name())
    strategy = PlacementGroupSchedulingStrategy(groups[group], bundle)
    return {"num_cpus": 0, "num_gpus": 1 / pool.max_colocate_count, "scheduling_strategy": strategy}


def on_cpu(replica: int) -> dict[str, Any]:
    """Return the Ray options of a CPU actor. Replicas are spread over the GPU nodes, whose files were checked."""
    # Ray would ignore a soft affinity of an actor that reserves nothing.
    nodes = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU"))
    strategy = NodeAffinitySchedulingStrategy(nodes[replica % len(nodes)], soft=False)
    return {"num_cpus": 0, "scheduling_strategy": strategy}
