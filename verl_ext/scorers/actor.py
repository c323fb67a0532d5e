"""The scoring models of a training run, in one Ray actor."""

import os

import ray

from envs.core.episode import Scorer
from envs.core.errors import UserError
from envs.report.settings import Scorers
from verl_ext.scorers.client import clients
from verl_ext.scorers.host import Host

_MAX_THREADS = 8


class ScoringActor:
    def __init__(self, chosen: Scorers) -> None:
        """Returns at once, so that they load while the trainer does."""
        self._chosen = chosen
        # Ray gives an actor that reserves no core one thread. This one works while the trainer waits for rewards.
        threads = os.environ.get("OMP_NUM_THREADS") or str(min(_MAX_THREADS, len(os.sched_getaffinity(0))))
        placed = {"num_cpus": 0, "num_gpus": int(chosen.gpu), "runtime_env": {"env_vars": {"OMP_NUM_THREADS": threads}}}
        self._host = ray.remote(Host).options(**placed).remote(chosen)
        self._loaded = self._host.load.remote()

    def when_loaded(self) -> dict[str, Scorer]:
        try:
            ray.get(self._loaded)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError):
                raise error.cause from None
            raise
        return clients(self._chosen, self._host.read.remote)
