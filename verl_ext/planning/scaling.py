"""Choose a run's batch, length, learning rate and warm-up by the rule in config/scaling.yaml."""

import math

from omegaconf import OmegaConf

from envs.core.errors import UserError
from verl_ext.models.families import family_of
from verl_ext.models.hub import language_shapes
from verl_ext.planning.plan import Plan
from verl_ext.planning.rules import has_critic
from verl_ext.settings.sections import VisionConfig

_BATCH, _MINI_BATCH = "data.train_batch_size", "actor_rollout_ref.actor.ppo_mini_batch_size"
_UPDATES = "trainer.v1.separate_async.parameter_sync_step"


def optimiser_key(stage: str) -> str:
    return "optim" if stage == "sft" else "actor_rollout_ref.actor.optim"


def learning_rate(plan: Plan, stage: str, lora: bool) -> float:
    rule = plan.config.scaling
    rate = rule[stage].lr * _billions(plan) ** rule.lr_exponent * (rule.lora_factor if lora else 1)
    return float(f"{min(rate, rule.max_lr):.2g}")


def _billions(plan: Plan) -> float:
    return max(1, sum(map(math.prod, language_shapes(plan.model.path)))) / 1e9


def fit_batch(plan: Plan, wanted: int) -> None:
    """Default the batch to the largest, up to `wanted`, that SFT's ranks or the user's mini-batches divide."""
    keys = ["trainer.n_gpus_per_node"] if plan.stage == "sft" else {_MINI_BATCH, _UPDATES} & set(plan.overridden)
    parts = [OmegaConf.select(plan.tree, key) for key in keys]
    if all(type(count) is int and count > 0 for count in (wanted, *parts)):  # The rules name any other value.
        plan.default(_BATCH, max(unit := math.prod(parts), wanted // unit * unit))


def resolve_scaling(plan: Plan) -> None:
    """Set all that the rule covers, once the model and the number of rows are known."""
    rule, data, trainer = plan.config.scaling, plan.tree.data, plan.tree.trainer
    rows = plan.rows["train_files"]
    if 0 < data.train_max_samples < rows:
        rows = data.train_max_samples
    if not {_MINI_BATCH, _UPDATES} & set(plan.overridden):
        by_size = round(math.log2(rule.batch * _billions(plan) ** rule.batch_exponent))
        by_rows = math.floor(math.log2(rows / rule.steps_per_epoch))
        wanted = max(rule[plan.stage].min_batch, 2 ** min(by_size, by_rows))
        fit_batch(plan, min(wanted, data.train_batch_size, rows))
    if rows < data.train_batch_size:
        raise UserError(f"{_BATCH}={data.train_batch_size}, but there are {rows} training rows. Lower it.")

    # veRL ends without a last checkpoint when its epochs run out before its steps.
    per_epoch = rows // data.train_batch_size
    if trainer.total_training_steps is None:
        trainer.total_training_steps = per_epoch * trainer.total_epochs
    trainer.total_epochs = -(-trainer.total_training_steps // per_epoch)
    if trainer.save_freq is None:
        trainer.save_freq = trainer.test_freq if trainer.test_freq > 0 else trainer.total_training_steps

    optim = optimiser_key(plan.stage)
    plan.default(f"{optim}.lr", learning_rate(plan, plan.stage, plan.model.lora_rank > 0))
    if not plan.is_set(f"{optim}.lr_warmup_steps_ratio"):
        steps = int(rule.warmup_share * trainer.total_training_steps)
        plan.default(f"{optim}.lr_warmup_steps", min(steps, rule[plan.stage].max_warmup))
    if plan.stage == "train":
        plan.default("critic.optim.lr", learning_rate(plan, "sft", plan.config.critic.model.lora_rank > 0))


def describe_scaling(plan: Plan) -> list[str]:
    """Return the lines that tell the user the learning rate with its schedule, and which weights are trained."""
    optim, model = OmegaConf.select(plan.tree, optimiser_key(plan.stage)), plan.model
    warm_up = optim.lr_warmup_steps
    if not warm_up or warm_up < 0:
        warm_up = int(optim.lr_warmup_steps_ratio * plan.tree.trainer.total_training_steps)
    decay = "cosine decay" if optim.lr_scheduler_type == "cosine" else "no decay"
    critic = f"; the critic's is {plan.config.critic.optim.lr:g}" * (plan.stage == "train" and has_critic(plan.config))
    billions = _billions(plan)
    size = f"{billions:.1f}B" if billions >= 1 else f"{1000 * billions:.3g}M"
    trained = f"a LoRA adapter of rank {model.lora_rank} on" if model.lora_rank else "all of"
    trained += f" the language model's {size} weights" + ", held in 4 bits" * plan.config.qlora
    if family_of(model.path):
        frozen = VisionConfig.of(plan.config, sft=plan.stage == "sft").frozen
        trained += "; the vision tower is frozen" if frozen else ", and the vision tower"
    return [f"Learning rate: {optim.lr:g}, with {warm_up} steps of warm-up and {decay}{critic}", f"Trained: {trained}"]
