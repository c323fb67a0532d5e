"""Settings that follow from others: the repeatable mode, and flash attention where it is installed."""

from typing import TYPE_CHECKING

from omegaconf import OmegaConf

from verl_ext.models.families import family_of
from verl_ext.settings.hardware import nodes_for
from verl_ext.settings.scheduling import working
from verl_ext.settings.scorers import scorers_key, scoring_models

if TYPE_CHECKING:
    from verl_ext.settings.plan import Plan

_DETERMINISTIC = (
    *(f"actor_rollout_ref.{part}" for part in ("actor.fsdp_config", "ref.fsdp_config", "rollout")),
    *("critic.fsdp", "sft.engine"),
)


def settle_repeatable(plan: "Plan") -> None:
    """Rounding depends on what is computed together and on what was cached, and both depend on timing."""
    config = plan.config
    if not config.repeatable:
        return
    for key in _DETERMINISTIC:
        OmegaConf.update(config, f"{key}.full_determinism", True)
    config.savings.image_cache_gb = 0.0
    if scoring_models(config, plan.stage):
        OmegaConf.update(config, f"{scorers_key(config)}.batch_size", 1)
    if (rollout := config.actor_rollout_ref.rollout).name == "local":  # vLLM has kernels that ignore the batch.
        rollout.max_num_seqs, rollout.enable_prefix_caching, rollout.engine_kwargs.local.draft_tokens = 1, False, 0


def settle_attention(plan: "Plan") -> None:
    """Vision models keep SDPA: Gemma 3 needs it, and none of them is trained without padding."""
    config, key = plan.config, "model" if plan.stage == "sft" else "actor_rollout_ref.model"
    model = OmegaConf.select(plan.tree, key)
    chosen = {f"{key}.use_remove_padding", f"{key}.override_config.attn_implementation"} & set(plan.overridden)
    installed = all("flash_attn" in node.packages for node in working(nodes_for(plan.stage)))
    if config.hardware == "gpu" and installed and not chosen and family_of(model.path) is None:
        model.use_remove_padding, model.override_config.attn_implementation = True, "flash_attention_2"
        plan.notes.append("flash-attn is installed, and the trainer uses it.")
