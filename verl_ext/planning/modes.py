"""Derive the settings that follow from others: fused Adam, the repeatable mode and flash attention."""

from omegaconf import DictConfig, OmegaConf

from verl_ext.models.families import family_of
from verl_ext.planning.hardware import nodes_for
from verl_ext.planning.plan import Plan
from verl_ext.planning.scheduling import working

_DETERMINISTIC = (
    *(f"actor_rollout_ref.{part}" for part in ("actor.fsdp_config", "ref.fsdp_config", "rollout")),
    *("critic.fsdp", "sft.engine"),
)


def resolve_repeatable(plan: Plan) -> None:
    """Make a repeatable run deterministic. Rounding depends on batching and caching, which both depend on timing."""
    config = plan.config
    if not config.repeatable:
        return
    for key in _DETERMINISTIC:
        OmegaConf.update(config, f"{key}.full_determinism", True)
    config.savings.image_cache_gb = 0.0
    if (rollout := config.actor_rollout_ref.rollout).name == "local":  # vLLM has kernels that ignore the batch.
        rollout.max_num_seqs, rollout.enable_prefix_caching, rollout.engine_kwargs.local.draft_tokens = 1, False, 0


def resolve_attention(plan: Plan) -> None:
    """Use flash attention if installed. Vision models keep SDPA: Gemma 3 needs it, and all train with padding."""
    config, model, key = plan.config, plan.model, plan.model_key
    chosen = plan.is_set(f"{key}.use_remove_padding") or plan.is_set(f"{key}.override_config.attn_implementation")
    installed = all("flash_attn" in node.packages for node in working(nodes_for(plan.stage)))
    if config.hardware == "gpu" and installed and not chosen and family_of(model.path) is None:
        model.use_remove_padding, model.override_config.attn_implementation = True, "flash_attention_2"
        plan.notes.append("flash-attn is installed, and the trainer uses it.")


def resolve_optimisers(config: DictConfig) -> None:
    """Fuse torch's Adam on a CPU, where that is faster. Other optimisers cannot be fused under FSDP2."""
    for optim in (config.actor_rollout_ref.actor.optim, config.critic.optim, config.sft.optim):
        adam = optim.optimizer_impl == "torch.optim" and optim.optimizer in ("Adam", "AdamW")
        given = dict(optim.override_optimizer_config or {})
        if config.hardware == "cpu" and adam:
            optim.override_optimizer_config = {"fused": not given.get("foreach"), **given}
