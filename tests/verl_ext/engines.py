"""Building veRL's real engine on one rank, and running a batch through it."""

from functools import partial

import torch
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine import EngineRegistry
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import response_from_nested

from verl_ext.planning.compose import compose_config
from verl_ext.trainer.savings import decide

BASE = compose_config(["hardware=cpu"])[0]


def configured(**sections):
    config = BASE.copy()
    config.merge_with(sections)
    return config


def build(folder, actor=None, model=None, vision_config=None):
    config = configured(model=str(folder), actor_rollout_ref={"actor": actor or {}, "model": model or {}})
    actor_config = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    engine = EngineRegistry.new(
        "language_model",
        "fsdp2",
        model_config=omega_conf_to_dataclass(config.actor_rollout_ref.model),
        engine_config=actor_config.engine,
        optimizer_config=actor_config.optim,
        checkpoint_config=actor_config.checkpoint,
    )
    engine.vision_config = vision_config or engine.vision_config
    engine.initialize()
    return engine, partial(ppo_loss, config=actor_config), decide(config, engine.model_config.hf_config).savings


def log_probs(run, batch):
    return response_from_nested(run(batch.copy(), None, True)["model_output"]["log_probs"], batch["response_mask"])


def gradient(engine, run, batch, loss):
    with engine.train_mode():
        output = run(batch.copy(), loss, False)
        return torch.cat(
            [p.grad.to_local().flatten() for p in engine.module.parameters() if p.grad is not None]
        ), output
