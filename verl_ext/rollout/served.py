"""The frozen models of `served` roles in training, on the same back end as the policy."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from verl.workers.rollout.replica import get_rollout_replica_class

from verl_ext.cluster import seats
from verl_ext.cluster.reviving import Revivable, Reviver, actor_starter
from verl_ext.models.checks import served_length
from verl_ext.rollout.local.server import EngineLimits, LocalServer
from verl_ext.rollout.sampling import Completion, Sampling, Shown
from verl_ext.rollout.servers import Generate, remote
from verl_ext.settings.placement import Service, services, trainers_placement
from verl_ext.settings.sections import Seeing


class ServedModels:
    def __init__(self, config: DictConfig, revivable: Reviver) -> None:
        self._config, self._revivable = config, revivable
        self._servers: dict[str, list[Revivable]] = {}
        self._sleepers: list[Revivable] = []

    def start_on_cpus(self) -> None:
        """Returns at once, so that they load while the trainer does."""
        config = self._config
        limits = EngineLimits.from_rollout(config.actor_rollout_ref.rollout)
        seeing = Seeing(cache_gb=config.savings.image_cache_gb)
        for service in services(config, "train"):
            for number in range(service.replicas or 1):
                options = seats.on_cpu(number) | {"max_concurrency": config.env.max_concurrent + 8}
                start = actor_starter(ray.remote(LocalServer).options(**options), service.model, limits, seeing=seeing)
                self._servers.setdefault(str(service.model), []).append(self._revivable(service.name, start))

    def start_on_gpus(self, trainers_pool: Any) -> None:
        """While the policy sleeps. Models start in turn and then sleep too, since vLLM measures the free memory."""
        for service in sorted(trainers_placement(self._config).services, key=lambda each: -each.tensor_parallel):
            if service.model:
                pools = enumerate(seats.pools(service, trainers_pool))
                replicas = [self._revivable(service.name, self._starter(service, *each)) for each in pools]
                self._servers[service.model] = replicas
                self.wait_until_ready()
                if not service.own:
                    self._sleepers += replicas
                    _ask_all(replicas, lambda replica: replica.sleep())

    def wait_until_ready(self) -> None:
        for replicas in self._servers.values():
            for replica in replicas:
                replica.wait_until_ready()

    def sleep(self) -> None:
        """Those that share the trainer's GPUs leave their memory to it."""
        _ask_all(self._sleepers, lambda replica: replica.sleep())

    def wake(self) -> None:
        _ask_all(self._sleepers, lambda replica: replica.wake_up())

    def generators(self) -> dict[str, list[Generate]]:
        return {model: list(map(self._generator, replicas)) for model, replicas in self._servers.items()}

    def _generator(self, server: Revivable) -> Generate:
        on_vllm = self._config.hardware == "gpu"

        async def generate(prompt: list[int], sampling: Sampling, shown: Shown | None) -> Completion:
            return await server.ask(
                lambda it: remote(it.server_handle if on_vllm else it, on_vllm)(prompt, sampling, shown)
            )

        return generate

    def _starter(self, service: Service, rank: int, pool: Any) -> Callable[[], Any]:
        rollout, model = replica_settings(self._config, service)
        earlier: list[Any] = []
        lives = count()

        def start() -> Any:
            while earlier:
                dead = earlier.pop()
                for actor in (*dead.servers, *dead.workers):
                    ray.kill(actor)
            replica = get_rollout_replica_class(rollout.name)(
                replica_rank=rank,
                config=rollout,
                model_config=model,
                gpus_per_node=service.tensor_parallel,
                is_teacher_model=True,
                name_suffix=f"{service.key}_{next(lives)}",
            )
            earlier.append(replica)
            asyncio.run(replica.init_colocated(pool))
            return replica

        return start


def _ask_all(servers: list[Revivable], request: Callable[[Any], Any]) -> None:
    async def ask() -> None:
        await asyncio.gather(*(server.ask(request) for server in servers))

    asyncio.run(ask())


def replica_settings(config: DictConfig, service: Service) -> tuple[DictConfig, DictConfig]:
    """veRL's rollout and model sections for a frozen model."""
    policys = config.actor_rollout_ref.rollout
    rollout = {
        "_target_": "verl.workers.config.RolloutConfig",
        **{key: policys[key] for key in ("name", "dtype", "enforce_eager", "full_determinism", "max_num_seqs")},
        "load_format": "auto",  # The default, `dummy`, means random weights.
        "tensor_model_parallel_size": service.tensor_parallel,
        "gpu_memory_utilization": service.share,
        "max_model_len": served_length(config, str(service.model)),
        "free_cache_engine": not service.own,
        # veRL's own `quantization` expects weights that a trainer has quantised. This has vLLM do it as it loads.
        "engine_kwargs": {"vllm": {"quantization": service.quantization}},
    }
    model = {"_target_": "verl.workers.config.HFModelConfig", "path": service.model}
    return OmegaConf.create(rollout), OmegaConf.create(model)
