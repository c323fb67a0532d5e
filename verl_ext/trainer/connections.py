"""Connect an episode runner to a training run's Ray actors, in the driver or in an episode worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from envs.core import Env
from verl_ext.cluster.restarts import Reachable
from verl_ext.planning.placement import SCORERS
from verl_ext.planning.scorers import scoring_models
from verl_ext.rollout.backend import Backend
from verl_ext.rollout.backends import backend_for
from verl_ext.rollout.role_binding import bind_roles
from verl_ext.rollout.runner import EpisodeRunner
from verl_ext.rollout.sampling import Completion, ImageInputs, Sampling
from verl_ext.rollout.servers import Generate, continuing
from verl_ext.scorers import actor as scoring_actors
from verl_ext.settings.sections import episode_workers, is_asynchronous


@dataclass(frozen=True)
class ServerHandle:
    """This is all that another process needs of a served model's replica."""

    server_handle: Any


def make_runner(
    config: DictConfig, env: Env[Any], policy: Sequence[Any], frozen: Mapping[str, Sequence[Reachable]]
) -> EpisodeRunner:
    """`policy` is the policy's servers. `frozen` has served models' replicas by folder, and the scorers' by name."""
    backend = backend_for(config)
    replicas = list(map(backend.connect, policy))
    if is_asynchronous(config):
        replicas = [continuing(each, max(1, backend.max_requests // episode_workers(config))) for each in replicas]
    served = {model: [_generator(backend, each) for each in own] for model, own in frozen.items() if model != SCORERS}
    chosen = scoring_models(config, "train")
    scorers = scoring_actors.connect(chosen, frozen[SCORERS]) if chosen else {}
    return EpisodeRunner(env, bind_roles(config, env, replicas, served), config.seed, scorers)


def _generator(backend: Backend, server: Reachable) -> Generate:
    async def generate(prompt: list[int], sampling: Sampling, vision: ImageInputs | None) -> Completion:
        return await server.ask(lambda it: backend.connect(it.server_handle)(prompt, sampling, vision))

    return generate
