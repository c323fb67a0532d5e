"""Choose an adapter's settings where the user has given none, and check those of QLoRA."""

import re
from typing import Any

from omegaconf import OmegaConf

from envs.core.errors import UserError
from verl_ext.models.hub import origin_of
from verl_ext.planning.plan import Plan
from verl_ext.planning.scaling import learning_rate, optimiser_key
from verl_ext.settings.sections import uses_qlora


def default_lora(plan: Plan) -> dict[str, Any]:
    """Return the settings that turn LoRA on, or none if that has been decided."""
    model, rank = plan.model_key, plan.config.small_gpu.lora_rank
    if plan.model.lora_rank or plan.is_set(f"{model}.lora_rank"):
        return {}
    settings: dict[str, Any] = {f"{model}.lora_rank": rank, f"{model}.lora_alpha": rank}
    settings[f"{optimiser_key(plan.stage)}.lr"] = learning_rate(plan, plan.stage, lora=True)
    return {key: value for key, value in settings.items() if not plan.is_set(key)}


def resolve_qlora(plan: Plan) -> None:
    config, model, key = plan.config, plan.model, plan.model_key
    if not plan.trains:
        plan.notes += ["qlora=true is for training. A model is run as it was saved."] * config.qlora
        return
    if uses_qlora(model) != config.qlora:
        raise UserError(f"{key}.lora.qlora follows qlora. Set qlora instead.")
    if not config.qlora:
        return
    for name, value in (chosen := default_lora(plan)).items():
        OmegaConf.update(plan.tree, name, value)
    if chosen:
        plan.notes.append(f"For QLoRA: {' '.join(f'{name}={value}' for name, value in chosen.items())}")
    engine = config.sft.engine if plan.stage == "sft" else config.actor_rollout_ref.actor
    problems = {
        f"qlora=true trains an adapter. Raise {key}.lora_rank above 0.": not model.lora_rank,
        "qlora=true needs strategy=fsdp2.": engine.strategy != "fsdp2",
        "qlora=true takes no LoRA on the embeddings or the output layer. Leave them out of target_modules.": re.search(
            "lm_head|embed", str(model.target_modules)
        ),
    }
    if found := [problem for problem, holds in problems.items() if holds]:
        raise UserError(*found)
    if origin_of(model.path).get("qlora"):
        plan.warnings.append(
            "This model is the merged export of a QLoRA run, and rounding it to 4 bits again undoes much of what that "
            f"run learned. Use `medrl export --adapter`, and give that as {key}.lora_adapter_path on the same base."
        )
