"""An estimate of each GPU's memory, from the models' sizes. docs/clusters.md has the method."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from omegaconf import DictConfig
from safetensors import safe_open
from transformers import AutoConfig

from verl_ext.models.checks import blame, served_length
from verl_ext.settings.placement import Service, policy_service, same_servers
from verl_ext.settings.plan import Plan
from verl_ext.settings.rules import has_critic

_GB = 2**30
_PROCESS_GB = 1.0
"""CUDA's context and buffers, which a sleeping server keeps too."""
_MAX_SHARES = 0.95
_STORED_PER_TOKEN_AND_LAYER = {True: 2, False: 34}
"""Bytes for each of the model's dimensions, with and without gradient checkpointing."""


@dataclass(frozen=True)
class Size:
    parameters: int
    stored_bytes: int
    layers: int
    width: int
    vocabulary: int
    heads: int
    cache_bytes: int
    """Of one token's keys and values, in half precision."""

    @classmethod
    def of(cls, folder: str, trust_remote_code: bool = False) -> "Size":
        with blame(f"The model {folder} will not load"):
            text = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code).get_text_config()
            files, parameters = list(Path(folder).glob("model*.safetensors")), 0
            for file in files:
                with safe_open(file, "np") as weights:
                    parameters += sum(math.prod(weights.get_slice(name).get_shape()) for name in weights.keys())  # noqa: SIM118
            layers, width, heads = text.num_hidden_layers, text.hidden_size, text.num_attention_heads
        cached = (getattr(text, "num_key_value_heads", 0) or heads) * (getattr(text, "head_dim", 0) or width // heads)
        stored = sum(file.stat().st_size for file in files)
        return cls(parameters, stored, layers, width, text.vocab_size, heads, 4 * layers * cached)


@dataclass
class _Load:
    """Of one GPU, in GB."""

    names: list[str] = field(default_factory=list)
    shares: float = 0
    sampling: float = 0
    training: float = 0


@dataclass
class Estimate:
    lines: list[str]
    problems: list[str]
    warnings: list[str]


def estimate(plan: Plan, card_gb: float) -> Estimate:
    config, placement = plan.config, plan.placement
    loads, found = [_Load() for _ in range(placement.gpus)], Estimate([], [], [])
    servers = list(placement.services)
    if plan.stage in ("train", "sft"):
        resident, state, activations = _trainer(plan)
        for load in loads[: placement.policy_gpus]:
            load.names.append("the trainer")
            load.sampling, load.training = resident + _PROCESS_GB, state + activations + _PROCESS_GB
        if state > card_gb:
            found.problems.append(
                f"The trainer's weights, gradients and optimiser take {state:.0f} GB of each {card_gb:.0f} GB GPU. "
                "Use more GPUs, LoRA or a smaller model."
            )
    if plan.stage == "train" or plan.local_policy:
        policy = policy_service(config, placement.policy_gpus)
        servers = [policy, *(each for each in servers if plan.stage == "train" or not same_servers(each, policy))]
    for service in servers:
        found.problems += _server_problems(config, service, card_gb)
        for load in (loads[gpu] for gpus in service.gpus for gpu in gpus):
            load.names.append(service.name + (f" ({service.quantization})" if service.quantization else ""))
            load.shares += service.share
            load.sampling += service.share * card_gb
            load.training += service.share * card_gb if service.own or not service.model else _PROCESS_GB
    for load, alike in groupby(range(len(loads)), loads.__getitem__):
        first, *rest = alike
        gpus = f"GPUs {first}-{rest[-1]}" if rest else f"GPU {first}"
        phases = {"sampling": load.sampling} if plan.stage != "sft" else {}
        phases |= {"training": load.training} if plan.stage in ("train", "sft") else {}
        needs = " and ".join(f"{gb:.0f} GB in {phase}" for phase, gb in phases.items())
        found.lines.append(f"{gpus}: {', '.join(load.names) or 'unused'}. About {needs}, of {card_gb:.0f}.")
        if load.shares > _MAX_SHARES:
            found.problems.append(
                f"On {gpus} the shares of memory add up to {load.shares:.2f}, and {_MAX_SHARES} is the most. Lower a "
                "gpu_memory_utilization, or give a role placement=own."
            )
        elif max(phases.values()) > card_gb:
            found.warnings.append(f"{gpus} may run out of memory. docs/clusters.md lists what saves some.")
    return found


def _trainer(plan: Plan) -> tuple[float, float, float]:
    """GB a GPU: what stays there while episodes are played, the most state that is there at once, and activations."""
    config = plan.config
    if plan.stage == "sft":
        trained, tokens = [(config.sft.model, config.sft.engine)], config.sft.data.max_token_len_per_gpu
    else:
        actor = config.actor_rollout_ref.actor
        trained, tokens = [(config.actor_rollout_ref.model, actor.fsdp_config)], actor.ppo_max_token_len_per_gpu
        trained += [(config.critic.model, config.critic.fsdp)] * has_critic(config)
    resident = loaded = activations = 0.0
    for model, fsdp in trained:
        size = Size.of(model.path, model.trust_remote_code)
        shards = min(fsdp.fsdp_size, plan.placement.policy_gpus) if fsdp.fsdp_size > 0 else plan.placement.policy_gpus
        weights = 0 if fsdp.offload_policy else size.parameters * (4 if "32" in fsdp.model_dtype else 2) / shards
        gradients = 0 if model.lora_rank else weights
        stays = weights * (not fsdp.param_offload) + 2 * gradients * (not fsdp.optimizer_offload)
        resident, loaded = resident + stays, max(loaded, weights + 3 * gradients - stays)
        stored = _STORED_PER_TOKEN_AND_LAYER[bool(model.enable_gradient_checkpointing)] * size.layers * size.width
        activations = max(activations, tokens * (stored + 8 * size.vocabulary) + 6 * size.vocabulary * size.width)
    return resident / _GB, (resident + loaded) / _GB, activations / _GB


def _server_problems(config: DictConfig, service: Service, card_gb: float) -> Iterator[str]:
    if service.model is None:
        return
    policy = config.actor_rollout_ref.model
    trusted = policy.trust_remote_code and service.model == policy.path
    size, parallel = Size.of(service.model, trusted), service.tensor_parallel
    if size.heads % parallel:
        yield f"The {size.heads} attention heads of {service.name} cannot be split over {parallel} GPUs."
    each = 2 if not service.quantization else 1 if "8" in service.quantization else 0.5
    length = served_length(config, service.model, trusted)
    if service.key == "actor_rollout_ref.rollout":
        length = config.actor_rollout_ref.rollout.max_model_len or length
    least = (min(size.stored_bytes, size.parameters * each) + length * size.cache_bytes) / parallel / _GB + _PROCESS_GB
    if least > service.share * card_gb:
        yield (
            f"The weights of {service.name} and one whole context need {least:.1f} GB a GPU, and its share is "
            f"{service.share * card_gb:.1f}. Raise {service.key}.gpu_memory_utilization above "
            f"{least / card_gb:.2f}, or its tensor parallelism, or quantise it."
        )
