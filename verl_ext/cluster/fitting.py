"""Change a run's defaults as little as possible so that it fits a small GPU. The user's settings are never changed.

First the samplers' memory is divided anew, which changes no result. Then comes LoRA, and last a smaller served model.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from omegaconf import OmegaConf

from verl_ext.cluster import memory
from verl_ext.models.hub import local_folder
from verl_ext.planning import rules
from verl_ext.planning.lora import default_lora
from verl_ext.planning.placement import Service, place, services
from verl_ext.planning.plan import Plan
from verl_ext.planning.vision import fit_lora_to_family
from verl_ext.settings.backends import capabilities
from verl_ext.settings.sections import roles

Settings = dict[str, Any]
"""Settings map config keys, as the run's command takes them, to values."""
_USABLE = 0.92
"""A run may fill this share of a GPU's memory. The rest is left for what the estimate misses."""
_REQUESTS, _LOCAL_CACHE_GB = 128, 1.5
_SAMPLING_BYTES = 32
"""vLLM reserves this many bytes for each request and each token of the vocabulary, to sort the logits in."""


def fit(plan: Plan, card_gb: float | None) -> bool:
    """Change the plan so that it fits, if it does not. Return False if that was tried, and nothing was enough.

    A resumed run keeps what it was given at its start.
    """
    if not (card_gb and plan.config.small_gpu.enable) or _may_fit(plan, card_gb):
        return True
    chosen = next((each for each in _fallbacks(plan, card_gb) if _can_fit(_changed(plan, each), card_gb)), None)
    if chosen is None:
        return False
    _apply(plan, chosen)
    plan.fitted, sampling = chosen, _sampler_settings(plan, card_gb)
    _apply(plan, sampling)
    if settings := " ".join(f"{key}={value}" for key, value in (chosen | sampling).items()):
        plan.notes.append(f"To fit {card_gb:.0f} GB: {settings}")
    return True


def _may_fit(plan: Plan, card_gb: float) -> bool:
    """Return whether the run might fit as it is. Activations are the estimate's least sure part, and count half."""
    found = memory.estimate(plan, card_gb)
    margin = memory.trainer_memory(plan).working / 2 if plan.stage in ("train", "sft") else math.inf
    return not found.problems and all(max(load.sampling, load.training - margin) <= card_gb for load in found.loads)


def _unset(plan: Plan, settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key not in plan.set_keys}


def _fallbacks(plan: Plan, card_gb: float) -> Iterator[Settings]:
    """Yield the changes of settings that might make the run fit, from the mildest to the most drastic."""
    yield {}
    if not plan.trains or plan.resumes:
        return
    small = plan.config.small_gpu
    frozen = (plan.config.sft if plan.stage == "sft" else plan.config.actor_rollout_ref.actor).freeze_vision_tower
    wants_tower = not frozen and any(key.endswith("freeze_vision_tower") for key in plan.set_keys)
    if lora := {} if wants_tower else default_lora(plan):
        yield lora
    if plan.stage == "train":
        by_default = (key for key, name in plan.models.items() if name == plan.base_model)
        smaller = {f"roles.{role}.model": model for role, model in small.roles.items() if model}
        if served := _unset(plan, {key: smaller[key] for key in by_default if key in smaller}):
            # It may have to be downloaded, so the run must at least fit without any served model.
            alone = replace(
                _changed(plan, lora), placement=place([], plan.placement.policy_gpus, plan.placement.sampler)
            )
            if _can_fit(alone, card_gb):
                yield lora | served


def _can_fit(plan: Plan, card_gb: float) -> bool:
    """Return whether the plan fits, with room to spare in training, once its samplers' memory is divided anew."""
    if plan.stage == "train" and any(rules.rl_problems(plan.config)):
        return False
    found = memory.estimate(_changed(plan, _sampler_settings(plan, card_gb)), card_gb)
    trains = plan.stage in ("train", "sft")
    return found.fits and not (trains and max(load.training for load in found.loads) > _USABLE * card_gb)


def _sampler_settings(plan: Plan, card_gb: float) -> Settings:
    config, sharing = plan.config, [each for each in memory.servers(plan) if not each.own]
    if not any(each.model for each in sharing):
        return {}
    rollout = config.actor_rollout_ref.rollout
    settings: Settings = {f"{memory.POLICY}.max_num_seqs": min(_REQUESTS, rollout.max_num_seqs)}
    if not capabilities(config).reserves_memory:
        cache = min(_LOCAL_CACHE_GB, rollout.engine_kwargs.local.cache_gb)
        return _unset(plan, settings | {f"{memory.POLICY}.engine_kwargs.local.cache_gb": cache})
    requests = _unset(plan, settings).get(f"{memory.POLICY}.max_num_seqs", rollout.max_num_seqs)
    needs = {
        each: memory.least_gb(config, each)
        + requests * memory.size_of(config, each).vocabulary * _SAMPLING_BYTES / memory.GB
        for each in sharing
        if each.model and not _has_own_share(plan, each)
    }
    taken = sum(each.share * card_gb for each in sharing if each not in needs)
    taken += memory.trainer_memory(plan).resident + memory.PROCESS_GB if plan.stage == "train" else 0
    # What is left over becomes cache, in the proportions of the usual shares.
    spare = max(0, _USABLE * card_gb - taken - sum(needs.values())) / (sum(each.share for each in needs) or 1)
    for each, gb in needs.items():
        percent = math.ceil(100 * (gb + spare * each.share) / card_gb)
        settings[f"{each.key}.gpu_memory_utilization"] = min(1, percent / 100)
    return _unset(plan, settings)


def _has_own_share(plan: Plan, service: Service) -> bool:
    if service.key == memory.POLICY:
        return f"{memory.POLICY}.gpu_memory_utilization" in plan.set_keys
    sharing = (role for role in roles(plan.config).values() if role.kind == "served" and role.model == service.model)
    return "served_memory_share" in plan.set_keys or any(role.gpu_memory_utilization for role in sharing)


def _changed(plan: Plan, settings: Settings) -> Plan:
    changed = replace(plan, config=copy.deepcopy(plan.config), notes=[], models=dict(plan.models))
    _apply(changed, settings)
    return changed


def _apply(plan: Plan, settings: Settings) -> None:
    for key, value in settings.items():
        if key in plan.models:
            plan.models[key], value = value, str(local_folder(value))
        OmegaConf.update(plan.tree, key, value, force_add=True)
    if any(key.endswith("lora_rank") for key in settings):
        fit_lora_to_family(plan)
    if plan.placement.services:
        plan.placement = place(services(plan.config, plan.stage), plan.placement.policy_gpus, plan.placement.sampler)
