"""Everything about a run that can be settled and checked before a model is loaded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from data_builders.loader import at_most, load_cases, load_dialogues
from data_builders.samples import write_samples
from data_builders.weighting import weighted_counts
from envs.core import Case, Env
from envs.core.errors import UserError
from envs.core.mix import Mix, cases_of, tasks_of
from verl_ext.models.hub import base_model, local_folder
from verl_ext.settings import rules
from verl_ext.settings.compose import Stage, compose_config, overridden, preset
from verl_ext.settings.contests import review_contest
from verl_ext.settings.modes import settle_attention, settle_repeatable
from verl_ext.settings.own_code import absolute, anchor_env
from verl_ext.settings.placement import Placement
from verl_ext.settings.scheduling import settle_placement
from verl_ext.settings.scorers import settle_scorers
from verl_ext.settings.sections import Savings, file_list, roles, section
from verl_ext.settings.tasks import cast_by_default, data_warnings, make_env
from verl_ext.settings.vision import require_images, settle_vision


@dataclass
class Plan:
    stage: Stage
    config: DictConfig
    overridden: list[str]
    """The keys that the command line sets."""
    preset: list[str] = field(default_factory=list)
    """The keys that the experiment's file sets."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    machine_problems: list[str] = field(default_factory=list)
    rows: dict[str, int] = field(default_factory=dict)
    """How many each of `train_files` and `val_files` holds."""
    models: dict[str, str] = field(default_factory=dict)
    """What the user called each model, by config key. The config itself holds local folders."""
    base_model: str | None = None
    placement: Placement = field(default_factory=lambda: Placement(0, ()))
    layout: list[str] = field(default_factory=list)
    """What each GPU holds, in words."""
    fitted: dict[str, Any] = field(default_factory=dict)
    """The settings that were chosen to make the run fit its GPUs, and that change what it learns."""

    @property
    def set_keys(self) -> set[str]:
        """The keys whose values somebody chose for this run, as the stage's command takes them."""
        return {*self.overridden, *self.preset}

    @property
    def local_policy(self) -> bool:
        """Whether an evaluation loads the policy's model itself."""
        return self.stage == "eval" and not self.config.policy.url

    @property
    def tree(self) -> DictConfig:
        """The config of veRL's trainer for this stage."""
        return self.config.sft if self.stage == "sft" else self.config

    @property
    def remarks(self) -> list[str]:
        notes = (f"Note: {note}" for note in self.notes)
        return [*self.layout, *notes, *(f"Warning: {warning}" for warning in self.warnings)]

    def describe_role(self, name: str, policy: str = "policy") -> str:
        role = roles(self.config)[name]
        model = f"{role.model} at {role.url}" if role.kind == "api" else self.models.get(f"roles.{name}.model")
        return " ".join(filter(None, [f"{name}:", policy if role.kind == "policy" else role.kind, model]))


@contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        problems += error.problems
    except OmegaConfBaseException as error:
        problems.append(f"{error.full_key}: {str(error).splitlines()[0]}")


def make_plan(arguments: Sequence[str], stage: Stage, sample_dir: Path) -> Plan:
    """Compose and check. Paths become absolute, because the run's processes work in its own folder."""
    config, problems = compose_config(arguments, stage)
    plan = Plan(stage, config, overridden(arguments), preset(arguments, stage))
    with noting(problems):
        OmegaConf.to_container(config, resolve=True)
        section(config, "savings", Savings)
        problems += rules.own_problems(config)
        problems += rules.rl_problems(config) if stage == "train" else rules.sft_problems(config.sft)
    with noting(problems):
        anchor_env(config)
        env = make_env(config)
        cast_by_default(config, env)
        if stage == "train":
            with noting(problems):
                problems += rules.role_problems(config, env, roles(config))
        _settle_data(plan, env, sample_dir, problems)
    if not problems:  # A download can take long, so every quick answer comes first.
        with noting(problems):
            _settle_length(plan)
            _settle_models(plan)
            settle_vision(plan)
            settle_scorers(plan)
            _settle_optimisers(config)
            settle_placement(plan)
            settle_attention(plan)
            settle_repeatable(plan)
        rollout = config.actor_rollout_ref.rollout
        # Or vLLM would want memory for the model's whole context.
        rollout.max_model_len = rollout.max_model_len or config.data.max_prompt_length + config.data.max_response_length
    if problems:
        raise UserError(*dict.fromkeys(problems))
    plan.warnings += rules.rl_warnings(config) if stage == "train" else ()
    return plan


def _settle_data(plan: Plan, env: Env[Any], sample_dir: Path, problems: list[str]) -> None:
    data, trainer = plan.tree.data, plan.tree.trainer
    prefix = "sft_" if plan.stage == "sft" else ""
    if not data.train_files:
        folders = write_samples(env, sample_dir)
        if not all((folder / f"{prefix}train.parquet").exists() for folder in folders):
            raise UserError("A sample of your own has no dialogues for SFT. Set data.train_files.")
        data.train_files = [str(folder / f"{prefix}train.parquet") for folder in folders]
        data.val_files = data.val_files or [str(folder / f"{prefix}val.parquet") for folder in folders]
        plan.notes.append("No data.train_files: using the built-in sample, which is synthetic.")
    validates = plan.stage == "train" and (trainer.test_freq > 0 or trainer.val_before_train)
    if plan.stage == "train" and not data.val_files:
        if validates:
            problems.append(
                "data.val_files is not set. Give the val.parquet that `medrl data` wrote, or turn validation off "
                "with trainer.test_freq=-1 trainer.val_before_train=false."
            )
        data.val_files = data.train_files  # veRL builds a validation loader even where none is used.
    cases: dict[str, list[Case]] = {}
    for key in ("train_files", "val_files"):
        if files := [absolute(file) for file in file_list(data[key])]:
            data[key] = files
            with noting(problems):
                if plan.stage == "train":
                    cases[key] = [case for _, case in load_cases(files, env, verify=True)]
                    require_images(cases[key], files)
                plan.rows[key] = len(load_dialogues(files, env, verify=True) if plan.stage == "sft" else cases[key])
    if plan.stage == "train" and not problems:
        evaluated = at_most(cases["val_files"], data.val_max_samples) if validates else []
        plan.warnings += data_warnings(env, cases["train_files"])
        review_contest(plan, env, cases["train_files"], evaluated)
        if isinstance(env, Mix):
            _settle_mix(plan, env, cases["train_files"])


def _settle_mix(plan: Plan, env: Mix, train: Sequence[Case]) -> None:
    sizes = {key: len(cases_of(key, train)) for key in tasks_of(env)}
    if unfed := [key for key, size in sizes.items() if not size]:
        raise UserError(f"data.train_files have no row for {unfed[0]}.")
    counts = weighted_counts(sizes, {key: OmegaConf.select(plan.config, key).weight for key in sizes})
    plan.rows["train_files"] = sum(counts.values())
    shares = (f"{count} of {key.removeprefix('env.tasks.')} (from {sizes[key]})" for key, count in counts.items())
    plan.notes.append(f"An epoch has these cases: {', '.join(shares)}.")


def _settle_length(plan: Plan) -> None:
    """veRL ends without a last checkpoint when its epochs run out first, so the number of steps is fixed here."""
    data, trainer = plan.tree.data, plan.tree.trainer
    rows = plan.rows["train_files"]
    if 0 < data.train_max_samples < rows:
        rows = data.train_max_samples
    if rows < data.train_batch_size:
        raise UserError(f"data.train_batch_size={data.train_batch_size}, but there are {rows} training rows. Lower it.")
    per_epoch = rows // data.train_batch_size
    if trainer.total_training_steps is None:
        trainer.total_training_steps = per_epoch * trainer.total_epochs
    trainer.total_epochs = -(-trainer.total_training_steps // per_epoch)
    if trainer.save_freq is None:
        trainer.save_freq = trainer.test_freq if trainer.test_freq > 0 else trainer.total_training_steps


def _settle_optimisers(config: DictConfig) -> None:
    """On a CPU torch's Adam is faster fused. Other optimisers cannot be fused under FSDP2."""
    for optim in (config.actor_rollout_ref.actor.optim, config.critic.optim, config.sft.optim):
        adam = optim.optimizer_impl == "torch.optim" and optim.optimizer in ("Adam", "AdamW")
        given = dict(optim.override_optimizer_config or {})
        if config.hardware == "cpu" and adam:
            optim.override_optimizer_config = {"fused": not given.get("foreach"), **given}


def _settle_models(plan: Plan) -> None:
    config = plan.config
    keys = ["sft.model.path"]
    if plan.stage == "train":
        keys = ["actor_rollout_ref.model.path", "critic.model.path"]
    plan.models = {key: str(OmegaConf.select(config, key)) for key in keys}
    for key, name in plan.models.items():
        OmegaConf.update(config, key, str(local_folder(name)))
    origin = plan.base_model = base_model(plan.models[keys[0]])
    if plan.stage == "train":
        settle_served(plan, lambda: origin)
    model = config.sft.model if plan.stage == "sft" else config.actor_rollout_ref.model
    for key in ("tokenizer_path", "hf_config_path", "lora_adapter_path"):
        if model[key] and Path(absolute(model[key])).exists():
            model[key] = absolute(model[key])


def settle_served(plan: Plan, default: Callable[[], str]) -> None:
    for name, role in roles(plan.config).items():
        if role.kind == "served":
            key = f"roles.{name}.model"
            plan.models[key] = role.model or default()
            OmegaConf.update(plan.config, key, str(local_folder(plan.models[key])), force_add=True)
