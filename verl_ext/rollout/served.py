"""Host the frozen models of `served` roles in training, on the same back end as the policy."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from omegaconf import DictConfig

from verl_ext.cluster import actor_options
from verl_ext.cluster.restarts import ActorFactory, RestartableActor
from verl_ext.planning.placement import Service, services, trainers_placement
from verl_ext.rollout.backends import backend_for
from verl_ext.rollout.sampling import Completion, ImageInputs, Sampling
from verl_ext.rollout.servers import Generate


class ServedModels:
    def __init__(self, config: DictConfig, restartable: ActorFactory) -> None:
        self._config, self._restartable, self._backend = config, restartable, backend_for(config)
        self._servers: dict[str, list[RestartableActor]] = {}
        self._sleepers: list[RestartableActor] = []

    def start_on_cpus(self) -> None:
        """Start the models on CPUs. Return at once, so that they load while the trainer does."""
        for service in services(self._config, "train"):
            self._start(service, [None] * (service.replicas or 1))

    def start_on_gpus(self, trainers_pool: Any) -> None:
        """Start the models while the policy sleeps. vLLM measures free memory, so each loads alone and then sleeps."""
        for service in sorted(trainers_placement(self._config).services, key=lambda each: -each.tensor_parallel):
            if service.model:
                replicas = self._start(service, actor_options.pools(service, trainers_pool))
                self.wait_until_ready()
                if not service.own:
                    self._sleepers += replicas
                    _ask_all(replicas, lambda replica: replica.sleep())

    def wait_until_ready(self) -> None:
        for replicas in self._servers.values():
            for replica in replicas:
                replica.wait_until_ready()

    def sleep(self) -> None:
        """Put the models that share the trainer's GPUs to sleep, which leaves their memory to the trainer."""
        _ask_all(self._sleepers, lambda replica: replica.sleep())

    def wake(self) -> None:
        _ask_all(self._sleepers, lambda replica: replica.wake_up())

    def generators(self) -> dict[str, list[Generate]]:
        return {model: list(map(self._generator, replicas)) for model, replicas in self._servers.items()}

    def _generator(self, server: RestartableActor) -> Generate:
        async def generate(prompt: list[int], sampling: Sampling, vision: ImageInputs | None) -> Completion:
            return await server.ask(lambda it: self._backend.connect(it.server_handle)(prompt, sampling, vision))

        return generate

    def _start(self, service: Service, pools: Sequence[Any]) -> list[RestartableActor]:
        replicas = [self._restartable(service.name, self._backend.starter(service, *each)) for each in enumerate(pools)]
        self._servers[str(service.model)] = replicas
        return replicas


def _ask_all(servers: list[RestartableActor], request: Callable[[Any], Any]) -> None:
    async def ask() -> None:
        await asyncio.gather(*(server.ask(request) for server in servers))

    asyncio.run(ask())
