"""The checks that need the model's files and veRL. They too come before Ray starts."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM
from verl.trainer.ppo.core_algos import get_adv_estimator_fn, get_policy_loss_fn
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config

from data_builders.loader import load_cases, load_dialogues
from envs.core.errors import UserError
from verl_ext.models.attention import obstacle
from verl_ext.rollout.casting import policy_renderer, served_renderer
from verl_ext.settings.compose import Stage
from verl_ext.settings.sections import file_list, make_env, roles
from verl_ext.trainer.dataset import render_dialogue

_UNSUPPORTED_ADAPTERS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "modules_to_save")


@contextmanager
def _blame(what: str) -> Iterator[None]:
    """Libraries raise every kind of exception over a bad file or setting."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{what}: {' '.join(str(error).split())[:400] or type(error).__name__}") from error


def check(config: DictConfig, stage: Stage) -> None:
    model, data = (
        (config.sft.model, config.sft.data) if stage == "sft" else (config.actor_rollout_ref.model, config.data)
    )
    local = stage == "train" and config.hardware == "cpu"
    with _blame(f"The model {model.path} will not load"):
        context = _check_model(model.path, model.trust_remote_code, local)
        renderer = policy_renderer(model, data)
    template = f"The chat template of {model.path} refuses the task's messages"
    if model.lora_adapter_path:
        with _blame(f"The adapter {model.lora_adapter_path} will not load"):
            _check_adapter(model)
    files = list(dict.fromkeys([*file_list(data.train_files), *file_list(data.val_files)]))

    if stage == "sft":
        with _blame("veRL refuses this config"):
            for part in ("engine", "optim", "checkpoint"):
                omega_conf_to_dataclass(config.sft[part])
        if data.truncation != "right":
            with _blame(template):
                dialogues = load_dialogues(files)
                lengths = [(row.place, len(render_dialogue(renderer, turns)[0])) for row, turns in dialogues]
            _refuse_longer(lengths, "data.max_length", data.max_length, ", or cut them with data.truncation=right")
        return

    env = make_env(config)
    openings = [(row.place, env.opening(case)) for row, case in load_cases(files, env)]
    with _blame(template):
        lengths = [(place, len(renderer.opening(messages))) for place, messages in openings]
    _refuse_longer(lengths, "data.max_prompt_length", data.max_prompt_length, "")
    if context and data.max_prompt_length + data.max_response_length > context:
        raise UserError(
            f"data.max_prompt_length and data.max_response_length add up to more than the model's {context}."
        )
    for name, role in roles(config).items():
        if role.kind == "served":
            with _blame(f"roles.{name}.model={role.model} will not load"):
                _check_model(str(role.model), False, local)
                served_renderer(str(role.model)).opening(openings[0][1])
    with _blame("veRL refuses this config"):
        get_adv_estimator_fn(config.algorithm.adv_estimator)
        get_policy_loss_fn(config.actor_rollout_ref.actor.policy_loss.loss_mode)
        omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
        validate_config(config, need_reference_policy(config), need_critic(config))


def _check_model(folder: str, trust_remote_code: bool, local_engine: bool) -> int | None:
    """Returns its context length. Of the weights only the headers are read."""
    hf_config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if hasattr(hf_config, "vision_config"):
        raise ValueError("it is a vision-language model, and MedRL trains text models")
    stored: dict[str, list[int]] = {}
    for file in Path(folder).glob("model*.safetensors"):
        with safe_open(file, "pt") as weights:
            stored |= {name: weights.get_slice(name).get_shape() for name in weights.keys()}  # noqa: SIM118
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(hf_config, trust_remote_code=trust_remote_code)
    # transformers fills what is missing with random numbers. It also renames some families' weights, so only where
    # every stored name is one of the model's does a missing name prove anything.
    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    if set(stored) <= set(model.state_dict()) and (missing := sorted(set(shapes) - set(stored))):
        raise ValueError(f"its weights lack {missing[0]}")
    if odd := [name for name, shape in stored.items() if shapes.get(name, shape) != shape]:
        raise ValueError(f"the shape of {odd[0]} is not what its config.json says")
    if local_engine and (reason := obstacle(model)):
        raise ValueError(f"the local engine cannot run it, as {reason}")
    return getattr(hf_config, "max_position_embeddings", None)


def _check_adapter(model: DictConfig) -> None:
    settings: dict[str, Any] = json.loads(Path(model.lora_adapter_path, "adapter_config.json").read_text())
    if used := [name for name in _UNSUPPORTED_ADAPTERS if settings.get(name)]:
        raise ValueError(f"it uses {used[0]}, and only plain LoRA can be sampled from and exported")
    if model.lora_rank != settings["r"]:
        raise ValueError(f"set lora_rank={settings['r']}, its rank")


def _refuse_longer(lengths: list[tuple[str, int]], key: str, limit: int, other_fix: str) -> None:
    if too_long := [(place, length) for place, length in lengths if length > limit]:
        place, length = max(too_long, key=lambda item: item[1])
        raise UserError(
            f"{len(too_long)} row(s) exceed {key}={limit}. The longest is {place}, with {length} tokens. "
            f"Raise {key}{other_fix}."
        )
