"""Carry out one RL run, from starting Ray to the last step."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import ray
import transfer_queue as tq
from omegaconf import DictConfig

from envs.core import Env
from verl_ext.cluster import actor_options
from verl_ext.cluster.restarts import ActorFactory, RestartableActor
from verl_ext.cluster.startup import start_ray
from verl_ext.cluster.watchdog import Watchdog
from verl_ext.planning.placement import SCORERS, trainers_placement
from verl_ext.planning.scorers import scoring_models
from verl_ext.planning.tasks import make_env
from verl_ext.reporting.faults import compares_rollouts
from verl_ext.rollout.backends import backend_for
from verl_ext.rollout.role_binding import bind_roles
from verl_ext.rollout.runner import EpisodeRunner
from verl_ext.rollout.served import ServedModels
from verl_ext.runs.events import Events
from verl_ext.scorers.actor import ScoringActors
from verl_ext.trainer import stopping
from verl_ext.trainer.run_logger import RunLogger
from verl_ext.trainer.trainer import Trainer


class RankDied(Exception):
    """A rank of the trainer or one of the policy's servers has died."""


def run(config: DictConfig, events: Events) -> None:
    restartable = partial(RestartableActor, events=events, patience=config.resource_timeout)
    env, served = make_env(config), ServedModels(config, restartable)
    trainer = Trainer(config, RunLogger(Path(config.run_dir), events, env, compares_rollouts(config)), served)
    start_ray(config)
    stopping.listen()
    watchdog = Watchdog(events, trainer.vital_actors, config.resource_timeout)
    status = 1
    try:
        runner = _start_models(config, env, trainer, served, restartable)
        watchdog.started = True
        events.send("ready")
        trainer.train(runner)
        status = 0
    except stopping.Stopped:
        status = 0
        raise
    except Exception as error:
        # A rank's death shows first as failed episodes, or as its peers' broken connections.
        if cause := watchdog.check_now():
            raise RankDied(cause) from error
        raise
    finally:
        watchdog.stop()
        if tracking := getattr(trainer, "logger", None):
            tracking.finish(exit_code=status)
        ray.shutdown()


def _start_models(
    config: DictConfig, env: Env, trainer: Trainer, served: ServedModels, restartable: ActorFactory
) -> EpisodeRunner:
    """Start the trainer, served models and scorers, as many at once as possible, since each is slow to import."""
    chosen, scoring = scoring_models(config, "train"), None
    if config.hardware == "cpu":
        served.start_on_cpus()
    if chosen and not chosen.hosting.gpu:
        scoring = ScoringActors(chosen, list(map(actor_options.on_cpu, range(chosen.hosting.replicas))), restartable)
    with ThreadPoolExecutor(1) as background:
        queue = background.submit(tq.init, config.transfer_queue)
        trainer.init()
        queue.result()
    served.wait_until_ready()
    if chosen and chosen.hosting.gpu:
        [service] = [each for each in trainers_placement(config).services if each.name == SCORERS]
        options = list(map(actor_options.on_gpu, actor_options.pools(service, trainer.pool)))
        scoring = ScoringActors(chosen, options, restartable)
    policy = list(map(backend_for(config).connect, trainer.llm_server_manager.server_handles))
    players = bind_roles(config, env, policy, served.generators())
    return EpisodeRunner(env, players, config.seed, scoring.when_loaded() if scoring else {})
