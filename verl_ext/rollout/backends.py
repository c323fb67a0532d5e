"""Look up a rollout back end by its `actor_rollout_ref.rollout.name`."""

from omegaconf import DictConfig

from verl_ext.rollout.backend import Backend
from verl_ext.rollout.local.backend import LocalBackend
from verl_ext.rollout.vllm.backend import VllmBackend

BACKENDS: dict[str, type[Backend]] = {"local": LocalBackend, "vllm": VllmBackend}


def backend_for(config: DictConfig) -> Backend:
    return BACKENDS[config.actor_rollout_ref.rollout.name](config)
