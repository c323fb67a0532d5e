"""Implement the rollout back end interface with vLLM."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import count
from typing import Any

from omegaconf import DictConfig, OmegaConf

from envs.core.episode import derive_seed
from verl_ext.models.checks import served_length
from verl_ext.models.families import FAMILIES
from verl_ext.planning.placement import Service
from verl_ext.rollout.backend import Backend, Replica
from verl_ext.rollout.servers import Generate, remote
from verl_ext.rollout.vllm.engine import engine
from verl_ext.rollout.vllm.requests import STRUCTURED_OUTPUTS, for_vllm

_POLICY_SETTINGS = ("name", "dtype", "enforce_eager", "full_determinism", "max_num_seqs", "max_num_batched_tokens")


class VllmBackend(Backend):
    @staticmethod
    def register() -> None:
        from verl_ext.rollout.vllm import training

        training.register()

    @property
    def max_requests(self) -> int:
        return max(super().max_requests, int(self.config.actor_rollout_ref.rollout.max_num_seqs))

    def obstacle(self, model: Any) -> str | None:
        family = FAMILIES.get(model.config.model_type)
        window = getattr(model.config.get_text_config(), "sliding_window", 0)
        if family and family.two_way and window and window < (tokens := model.config.mm_tokens_per_image):
            return (
                f"its sliding window of {window} is shorter than an image's {tokens} tokens, and vLLM would then drop "
                "the two-way attention within the image. Set actor_rollout_ref.rollout.name=local"
            )
        return None

    def connect(self, server: Any) -> Generate:
        return remote(server, partial(for_vllm, seeded=self.config.repeatable))

    def starter(self, service: Service, number: int, pool: Any | None) -> Callable[[], Replica]:
        import ray

        from verl_ext.rollout.vllm.training import VllmReplica

        earlier: list[Any] = []
        starts = count()

        def start() -> Any:
            while earlier:
                dead = earlier.pop()
                for actor in (*dead.servers, *dead.workers):
                    ray.kill(actor)
            name = f"{service.key}_{next(starts)}"
            rollout, model = replica_settings(self.config, service)
            rollout.seed = derive_seed(self.config.actor_rollout_ref.rollout.seed, name) % 2**31
            replica = VllmReplica(
                number, rollout, model, service.tensor_parallel, is_teacher_model=True, name_suffix=name
            )
            earlier.append(replica)
            asyncio.run(replica.init_colocated(pool))
            return replica

        return start

    def host(self, service: Service, gpus: range, is_policy: bool) -> AbstractContextManager[Generate]:
        return engine(self.config, service, gpus, is_policy)


def replica_settings(config: DictConfig, service: Service) -> tuple[DictConfig, DictConfig]:
    """Return veRL's rollout and model sections for a frozen model."""
    rollout = {
        "_target_": "verl.workers.config.RolloutConfig",
        **{key: config.actor_rollout_ref.rollout[key] for key in _POLICY_SETTINGS},
        "load_format": "auto",  # The default, `dummy`, means random weights.
        "tensor_model_parallel_size": service.tensor_parallel,
        "gpu_memory_utilization": service.share,
        "max_model_len": served_length(config, str(service.model)),
        "free_cache_engine": service.sleeps,
        # veRL's own `quantization` expects weights that a trainer has quantised. This has vLLM do it as it loads.
        "engine_kwargs": {"vllm": {"quantization": service.quantization, **STRUCTURED_OUTPUTS}},
    }
    model = {"_target_": "verl.workers.config.HFModelConfig", "path": service.model}
    return OmegaConf.create(rollout), OmegaConf.create(model)
