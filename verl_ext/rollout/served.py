"""Starting the frozen models of `served` roles, on the same back end as the policy."""

import asyncio
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from verl.single_controller.ray.base import split_resource_pool
from verl.workers.rollout.replica import get_rollout_replica_class

from verl_ext.models.checks import served_length
from verl_ext.rollout.local.server import EngineLimits, LocalServer
from verl_ext.settings.sections import Role, Seeing, served_models


def start_local(config: DictConfig) -> dict[str, list[Any]]:
    """One Ray actor a model. Returns at once, so that they load while the trainer does."""
    limits = EngineLimits.from_rollout(config.actor_rollout_ref.rollout)
    seeing = Seeing(cache_gb=config.savings.image_cache_gb)
    actor = ray.remote(LocalServer).options(num_cpus=0, max_concurrency=config.env.max_concurrent + 8)
    return {model: [actor.remote(model, limits, seeing=seeing)] for model in served_models(config)}


def replica_settings(config: DictConfig, model: str, role: Role) -> tuple[DictConfig, DictConfig]:
    """veRL's rollout and model sections for one frozen model on one GPU. It stays awake while the policy trains."""
    rollout = {
        "_target_": "verl.workers.config.RolloutConfig",
        "name": config.actor_rollout_ref.rollout.name,
        "load_format": "auto",  # The default, `dummy`, means random weights.
        "tensor_model_parallel_size": 1,
        "gpu_memory_utilization": role.gpu_memory_utilization,
        "max_model_len": served_length(config, model),
        "free_cache_engine": False,
    }
    return OmegaConf.create(rollout), OmegaConf.create({"_target_": "verl.workers.config.HFModelConfig", "path": model})


def start_on_gpus(config: DictConfig, pool: Any) -> dict[str, list[Any]]:
    """A replica of each model beside the policy on every GPU. Models start in turn, as vLLM measures free memory."""
    servers = {}
    for number, (model, role) in enumerate(served_models(config).items()):
        rollout, model_config = replica_settings(config, model, role)
        replicas = [
            get_rollout_replica_class(rollout.name)(
                replica_rank=rank,
                config=rollout,
                model_config=model_config,
                gpus_per_node=config.trainer.n_gpus_per_node,
                is_teacher_model=True,
                name_suffix=f"served{number}",
            )
            for rank in range(pool.world_size)
        ]
        asyncio.run(_colocate(replicas, split_resource_pool(pool, split_size=1)))
        servers[model] = [replica.server_handle for replica in replicas]
    return servers


async def _colocate(replicas: list[Any], pools: list[Any]) -> None:
    await asyncio.gather(*(replica.init_colocated(pool) for replica, pool in zip(replicas, pools, strict=True)))
