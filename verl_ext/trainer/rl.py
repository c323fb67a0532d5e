"""One RL run, from starting Ray to the last step."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray
import transfer_queue as tq
from omegaconf import DictConfig, OmegaConf
from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

from verl_ext.compat import ray_api_server
from verl_ext.reporting.events import Events
from verl_ext.reporting.journal import Journal
from verl_ext.rollout import served
from verl_ext.rollout.casting import cast
from verl_ext.rollout.servers import remote
from verl_ext.rollout.stage import Stage
from verl_ext.scorers.actor import ScoringActor
from verl_ext.settings.scorers import scoring_models
from verl_ext.settings.sections import make_env
from verl_ext.trainer.trainer import Trainer

# veRL reserves three CPUs a rank, and TransferQueue's actors one each. They are bookkeeping, not cores.
_CPUS_PER_RANK, _OTHER_CPUS = 3, 4
_SETUP_HOOK = "verl_ext.trainer.worker_setup.set_up"
_OBJECT_STORE_BYTES = 256 * 2**20  # Batches travel by TransferQueue, and weights never leave their rank.


def start_ray(config: DictConfig) -> None:
    ray_api_server.apply()
    ranks = config.trainer.n_gpus_per_node
    storage_units = config.transfer_queue.backend.SimpleStorage.num_data_storage_units
    defaults = {
        "address": "local",
        "include_dashboard": False,
        "num_cpus": _CPUS_PER_RANK * ranks + storage_units + _OTHER_CPUS,
        "runtime_env": get_ppo_ray_runtime_env(config) | {"worker_process_setup_hook": _SETUP_HOOK},
    }
    if config.hardware == "cpu":
        defaults |= {"num_gpus": ranks, "object_store_memory": _OBJECT_STORE_BYTES}
    given = {name: value for name, value in config.ray_kwargs.ray_init.items() if value is not None}
    os.environ["TRANSFER_QUEUE_ENABLE"] = "1"
    arguments: Any = OmegaConf.to_container(OmegaConf.merge(defaults, given))
    ray.init(**arguments)


def run(config: DictConfig, events: Events) -> None:
    env = make_env(config)
    trainer = Trainer(config, Journal(Path(config.run_dir), events, env))
    start_ray(config)
    succeeded = False
    try:
        # Every process spends its first seconds importing, so all are started before any is waited for.
        servers = served.start_local(config) if config.hardware == "cpu" else {}
        scoring = ScoringActor(chosen) if (chosen := scoring_models(config)) else None
        with ThreadPoolExecutor(1) as background:
            queue = background.submit(tq.init, config.transfer_queue)
            trainer.init()
            queue.result()
        ray.get([server.ready.remote() for replicas in servers.values() for server in replicas])
        if config.hardware == "gpu":
            trainer.checkpoint_manager.sleep_replicas()
            servers = served.start_on_gpus(config, trainer.resource_pool_manager.resource_pool_dict["global_pool"])
            trainer.checkpoint_manager.update_weights(0)

        on_vllm = config.hardware == "gpu"
        policy = [remote(server, on_vllm) for server in trainer.llm_server_manager.server_handles]
        frozen = {model: [remote(server, on_vllm) for server in replicas] for model, replicas in servers.items()}
        scorers = scoring.when_loaded() if scoring else {}
        events.send("ready")
        trainer.train(Stage(env, cast(config, env, policy, frozen), config.seed, scorers))
        succeeded = True
    finally:
        if tracking := getattr(trainer, "logger", None):
            tracking.finish(exit_code=0 if succeeded else 1)
        ray.shutdown()
