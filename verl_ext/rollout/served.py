"""Host the frozen models of `served` roles in training, on the same back end as the policy."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from omegaconf import DictConfig

from verl_ext.cluster import actor_options
from verl_ext.cluster.restarts import ActorFactory, RestartableActor
from verl_ext.planning.placement import Service, services, trainers_placement
from verl_ext.rollout.backends import backend_for


class ServedModels:
    def __init__(self, config: DictConfig, restartable: ActorFactory) -> None:
        self._config, self._restartable, self._backend = config, restartable, backend_for(config)
        self.servers: dict[str, list[RestartableActor]] = {}
        """The replicas of each model, by its folder."""
        self._sleepers: list[RestartableActor] = []

    def start_on_cpus(self) -> None:
        """Start the models on CPUs. Return at once, so that they load while the trainer does."""
        for service in services(self._config, "train"):
            self._start(service, [None] * (service.replicas or 1))

    def start_on_gpus(self, trainers_pool: Any) -> None:
        """Start the models while the policy sleeps. vLLM measures free memory, so each loads alone."""
        for service in sorted(trainers_placement(self._config).services, key=lambda each: -each.tensor_parallel):
            if service.model:
                replicas = self._start(service, actor_options.pools(service, trainers_pool))
                self.wait_until_ready()
                if service.sleeps:
                    self._sleepers += replicas
                    _ask_all(replicas, lambda replica: replica.sleep())

    def wait_until_ready(self) -> None:
        for replicas in self.servers.values():
            for replica in replicas:
                replica.wait_until_ready()

    def sleep(self) -> None:
        """Put the models that share the trainer's GPUs to sleep, which leaves their memory to the trainer."""
        _ask_all(self._sleepers, lambda replica: replica.sleep())

    def wake(self) -> None:
        _ask_all(self._sleepers, lambda replica: replica.wake_up())

    def _start(self, service: Service, pools: Sequence[Any]) -> list[RestartableActor]:
        replicas = [self._restartable(service.name, self._backend.starter(service, *each)) for each in enumerate(pools)]
        self.servers[str(service.model)] = replicas
        return replicas


def _ask_all(servers: list[RestartableActor], request: Callable[[Any], Any]) -> None:
    async def ask() -> None:
        await asyncio.gather(*(server.ask(request) for server in servers))

    asyncio.run(ask())
