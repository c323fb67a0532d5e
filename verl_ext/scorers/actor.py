"""The Ray actors that host the scoring models of a training run."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import ray

from envs.core.episode import Scorer
from envs.core.errors import UserError
from verl_ext.cluster.failures import ActorFactory, Reachable, actor_starter
from verl_ext.planning.placement import SCORERS
from verl_ext.planning.tasks import ScoringModels
from verl_ext.scorers.host import Host, clients

_MAX_THREADS = 8


class ScoringActors:
    def __init__(self, chosen: ScoringModels, placements: list[dict[str, Any]], restartable: ActorFactory) -> None:
        """Start an actor for each set of Ray options. Return at once, so that they load while other models do."""
        # Ray gives an actor that reserves no core one thread. These work while the trainer waits for rewards.
        threads = os.environ.get("OMP_NUM_THREADS") or str(min(_MAX_THREADS, len(os.sched_getaffinity(0))))
        host = ray.remote(runtime_env={"env_vars": {"OMP_NUM_THREADS": threads}})(Host)
        self.hosts = [
            restartable(SCORERS, actor_starter(host.options(**options), chosen, 0 if chosen.hosting.gpu else None))
            for options in placements
        ]

    def wait_until_ready(self) -> None:
        try:
            for host in self.hosts:
                host.wait_until_ready()
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError):
                raise error.cause from None
            raise


def connect(chosen: ScoringModels, hosts: Sequence[Reachable]) -> dict[str, Scorer]:
    return clients(chosen, [partial(_read, host) for host in hosts])


async def _read(host: Reachable, name: str, texts: list[str]) -> list[Any]:
    return await host.ask(lambda actor: actor.read.remote(name, texts))
