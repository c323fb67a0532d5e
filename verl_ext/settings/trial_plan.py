"""The plan of a run that trains nothing: an evaluation, an audit, or a game by hand."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from data_builders.loader import at_most, load_cases
from data_builders.samples import write_samples
from envs.core import Case, Env
from envs.core.contest import Contest
from envs.core.errors import UserError
from envs.core.mix import Mix
from verl_ext.models.hub import base_model, local_folder
from verl_ext.reporting.run_folder import read_run
from verl_ext.settings import rules
from verl_ext.settings.backends import keep_to_usable_backend
from verl_ext.settings.compose import Stage, compose_config, overridden, preset
from verl_ext.settings.contests import review_contest
from verl_ext.settings.modes import settle_repeatable
from verl_ext.settings.own_code import absolute, anchor_env
from verl_ext.settings.plan import Plan, noting, settle_served
from verl_ext.settings.scheduling import settle_placement
from verl_ext.settings.scorers import scorers_key, settle_scorers
from verl_ext.settings.sections import Role, Savings, file_list, policy_endpoint, roles, section
from verl_ext.settings.tasks import cast_by_default, data_warnings, make_env
from verl_ext.settings.vision import require_images, settle_vision
from verl_ext.trainer.checkpoints import find_weights, is_trained_here, run_of, trained_from

_POLICY = "actor_rollout_ref.model.path"
_A_PERSONS_DEADLINE = 365 * 24 * 3600


@dataclass(kw_only=True)
class TrialPlan(Plan):
    env: Env[Any]
    cases: Sequence[Case] = ()
    train: Sequence[Case] = ()
    """What the strategies are fitted on."""
    source: str = ""

    @property
    def policy_name(self) -> str:
        return self.models[_POLICY] if self.local_policy else f"{self.config.policy.model} at {self.config.policy.url}"


def make_trial_plan(
    arguments: Sequence[str],
    stage: Stage,
    sample_dir: Path,
    stand_ins: bool = False,
    unlabelled: Callable[[Env[Any]], Sequence[Case]] | None = None,
) -> TrialPlan:
    """With `stand_ins`, scripts take the place of every role's model. `unlabelled` gives cases that are not scored."""
    config, problems = compose_config(arguments, stage)
    plan, notes = None, list(keep_to_usable_backend(config))
    with noting(problems):
        OmegaConf.to_container(config, resolve=True)
        section(config, "savings", Savings)
        policy_endpoint(config)
        problems += rules.own_problems(config)
        problems += rules.trial_problems(config, stage)
    with noting(problems):
        anchor_env(config)
        if stage == "play":
            config.env.deadline = _A_PERSONS_DEADLINE
        plan = TrialPlan(stage, config, overridden(arguments), preset(arguments, stage), notes, env=make_env(config))
        cast_by_default(config, plan.env)
        if stage in ("audit", "referee") and isinstance(plan.env, Mix):
            raise UserError("Audit each task of a mix by itself: a trick that pays in one would hide among the others.")
        contestants = plan.env.contestants if isinstance(plan.env, Contest) else ()
        if stage in ("audit", "referee"):
            # They are no part of the reward, so no model of theirs is needed, and an audit covers both.
            config.roles.update({name: {"kind": "policy"} for name in contestants})
        stand_in_for = _stand_ins(plan) if stand_ins else []
        with noting(problems):
            played = {
                name: Role(kind="scripted") if name in stand_in_for else role for name, role in roles(config).items()
            }
            problems += rules.role_problems(config, plan.env, played)
        if unlabelled:
            plan.cases = unlabelled(plan.env)
            _without_scoring(config)
        else:
            _settle_cases(plan, sample_dir)
            plan.warnings += data_warnings(plan.env, plan.cases)
    if plan and not problems:
        with noting(problems):
            if stage != "referee" and not unlabelled:
                by_training_rules = stage == "audit"
                review_contest(
                    plan, plan.env, plan.cases if by_training_rules else (), () if by_training_rules else plan.cases
                )
            _cast_stand_ins(plan, [name for name in stand_in_for if name in roles(config)])
            _settle_models(plan)
            if stage == "eval":
                settle_vision(plan)
                plan.env = make_env(config)
            settle_scorers(plan)
            settle_placement(plan)
            settle_repeatable(plan)
    if problems or plan is None:
        raise UserError(*dict.fromkeys(problems))
    return plan


def _without_scoring(config: DictConfig) -> None:
    """No other role is asked, and no scorer loaded."""
    for name, role in roles(config).items():
        config.roles[name].kind = "policy" if role.kind == "policy" or name == "assessor" else None
    if key := scorers_key(config):
        OmegaConf.update(config, key, {"entities": "rules", "pathologies": "rules"})


def _stand_ins(plan: TrialPlan) -> list[str]:
    replaced = [name for name, role in plan.config.roles.items() if role and role.get("kind") in ("served", "api")]
    for name in replaced:
        if name not in plan.env.scripted_roles and name in plan.env.roles:
            raise UserError(f"This task has no script for the {name}. Add --with_models.")
    return replaced


def _cast_stand_ins(plan: TrialPlan, replaced: Sequence[str]) -> None:
    for name in replaced:
        plan.config.roles[name].kind = "scripted"
    if replaced:
        plan.notes.append(
            f"Scripts stand in for the {' and the '.join(replaced)}. Whether a model can be fooled, "
            "only --with_models shows."
        )


def _settle_cases(plan: TrialPlan, sample_dir: Path) -> None:
    """Afterwards data.val_files are the files that are played, and data.train_files those that are fitted on."""
    data, split = plan.config.data, plan.config.split
    train, val = ([absolute(file) for file in file_list(data[key])] for key in ("train_files", "val_files"))
    if synthetic := not train and not val:
        train = [absolute(folder / "train.parquet") for folder in write_samples(plan.env, sample_dir)]
        plan.notes.append("No data files: using the built-in sample, which is synthetic.")

    def beside(files: list[str], name: str) -> list[str]:
        return list(dict.fromkeys(str(Path(file).with_name(f"{name}.parquet")) for file in files))

    train = train or [file for file in beside(val, "train") if Path(file).exists()]
    if split is None:
        split = "train" if plan.stage == "audit" and train else "val" if val else "test"
    played = {"train": train, "val": val}.get(split) or beside(val or train, split)
    if missing := [file for file in played if not Path(file).exists() and file not in (*train, *val)]:
        raise UserError(f"There is no {missing[0]} for split={split}. Name the cases to play in data.val_files.")
    data.train_files, data.val_files = train, played

    everything = [case for _, case in load_cases(played, plan.env, verify=True)]
    if plan.stage != "audit":
        require_images(everything, played)
    plan.cases = at_most(everything, data.val_max_samples)
    plan.train = everything if played == train else [case for _, case in load_cases(train, plan.env)]
    plan.source = f"the sample's {split} split" if synthetic else ", ".join(played)
    if twice := [name for name, count in Counter(case.id for case in plan.cases).items() if count > 1]:
        raise UserError(f"Several cases of {plan.source} have the id {twice[0]}. Play each file by itself.")
    if isinstance(plan.env, Contest):
        return
    if not train and plan.stage == "audit":
        raise UserError("The blind guess is fitted on training cases. Set data.train_files.")
    if not train and plan.stage == "eval":
        plan.notes.append("There are no baselines, since they are fitted on data.train_files, which is not set.")


def _settle_models(plan: TrialPlan) -> None:
    config: DictConfig = plan.config
    name = str(OmegaConf.select(config, _POLICY))
    path = Path(name).expanduser()
    weights = find_weights(path).resolve() if is_trained_here(path) else None

    def origin() -> str:
        found = base_model(name) if weights is None else trained_from(weights)
        if found is None:
            raise UserError(f"{name} lies in no run's folder, so its base model is unknown. Set roles.NAME.model.")
        return found

    if plan.local_policy:
        plan.models[_POLICY] = name
        OmegaConf.update(config, _POLICY, str(weights or local_folder(name)))
    elif plan.stage == "eval" and {"model", _POLICY} & set(plan.overridden):
        plan.notes.append(f"The policy is the API's model, and not {name}.")
    # A served role that was made smaller for training stays so, or scores would not be those of the run's validation.
    fitted = read_run(run).get("fitted", {}) if weights and (run := run_of(weights)) else {}
    for role, settings in roles(config).items():
        if settings.kind == "served" and not settings.model and (smaller := fitted.get(key := f"roles.{role}.model")):
            OmegaConf.update(config, key, smaller, force_add=True)
    settle_served(plan, origin)
