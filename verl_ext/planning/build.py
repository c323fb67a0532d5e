"""Turn overrides into a checked plan. Every command takes this one path, before any model is loaded."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from envs.core import Case, Env
from envs.core.errors import UserError
from envs.core.mix import Mix
from envs.core.two_player import TwoPlayerEnv
from verl_ext.planning import rules
from verl_ext.planning.asynchronous import resolve_asynchronous
from verl_ext.planning.compose import compose_config, preset, resumed_config
from verl_ext.planning.data import resolve_evaluation_data, resolve_training_data
from verl_ext.planning.lora import resolve_qlora
from verl_ext.planning.models import resolve_evaluation_models, resolve_training_models
from verl_ext.planning.modes import resolve_attention, resolve_optimisers, resolve_repeatable
from verl_ext.planning.overrides import overridden
from verl_ext.planning.own_code import make_paths_absolute
from verl_ext.planning.plan import Plan, collecting
from verl_ext.planning.roles import role_setting_problems
from verl_ext.planning.scaling import fit_batch, resolve_scaling
from verl_ext.planning.scheduling import resolve_placement
from verl_ext.planning.scorers import choose_scorers, fetch_scorers, scoring_models
from verl_ext.planning.tasks import (
    bind_default_roles,
    data_problems,
    data_warnings,
    judge_roles,
    make_env,
    stand_in_warnings,
)
from verl_ext.planning.token_caps import fit_micro_batches, resolve_token_caps
from verl_ext.planning.tools import toolbox
from verl_ext.planning.two_player import review_two_player
from verl_ext.planning.vision import resolve_vision
from verl_ext.registry import find_task
from verl_ext.settings.backends import keep_to_usable_backend
from verl_ext.settings.sections import Role, Savings, Stage, leaves, policy_endpoint, roles, section

_HUMAN_DEADLINE_SECONDS = 365 * 24 * 3600


def make_plan(
    arguments: Sequence[str],
    stage: Stage,
    sample_dir: Path,
    stand_ins: bool = False,
    unlabelled: Callable[[Env[Any]], Sequence[Case]] | None = None,
    person: str | None = None,
    resolve_data: Callable[[Plan], None] | None = None,
) -> Plan:
    """Return the plan, or raise all that is wrong with it. Paths become absolute, since a run works in its own folder.

    With `stand_ins`, scripts take the place of every role's model. `unlabelled` gives cases that are not scored.
    `person` is a role that the user plays, and that so needs neither a model nor a script. `resolve_data` sets
    the plan's cases, in place of an evaluation's data files.
    """
    stored = {} if person or unlabelled else resumed_config(arguments, stage)
    config, problems = compose_config(arguments, stage, stored)
    kept = dict(leaves(stored["sft"] if stage == "sft" else stored, "")) if stored else {}
    plan = Plan(stage, config, list(overridden(arguments)), preset(config.experiment, stage), person, kept)
    plan.notes += () if plan.trains else keep_to_usable_backend(config)
    with collecting(problems):
        OmegaConf.to_container(config, resolve=True)
        section(config, "savings", Savings)
        if not plan.trains:
            policy_endpoint(config)
        else:
            fit_batch(plan, plan.tree.data.train_batch_size)
            fit_micro_batches(plan)
        problems += [*rules.common_problems(config), *rules.ignored_reward_problems(config, plan.overridden)]
        problems += resolve_asynchronous(plan) if stage == "train" else ()
        problems += rules.stage_problems(config, stage)
    with collecting(problems):
        scripted = _resolve_roles(plan, stand_ins, problems, scored=not unlabelled)
        if plan.trains:
            resolve_training_data(plan, sample_dir, problems)
        elif unlabelled:
            plan.cases = unlabelled(plan.env)
            _without_scoring(plan)
        else:
            (resolve_data or partial(resolve_evaluation_data, sample_dir=sample_dir))(plan)
            plan.warnings += data_warnings(plan.env, plan.cases)
        problems += () if unlabelled else data_problems(plan.env, plan.cases)
    if not problems:  # A download can take long, so every quick answer comes first.
        with collecting(problems):
            if (
                stage in ("eval", "audit", "play", "agreement") and not unlabelled
            ):  # An audit plays by the rules of training.
                review_two_player(plan, plan.env, *((plan.cases, ()) if stage == "audit" else ((), plan.cases)))
            _bind_stand_ins(plan, [name for name in scripted if name in roles(config)])
            _resolve_models_and_machines(plan, scored=not unlabelled)
            problems += rules.stage_problems(config, stage) if plan.trains else ()  # Of what has been derived.
    if problems:
        raise UserError(*dict.fromkeys(problems))
    plan.warnings += rules.rl_warnings(config) if stage == "train" else ()
    return plan


def _resolve_roles(plan: Plan, stand_ins: bool, problems: list[str], scored: bool) -> list[str]:
    """Make the environment, and check who plays its roles. Return the roles for which scripts will stand in."""
    config = plan.config
    make_paths_absolute(config)
    if plan.stage == "play" or plan.person:
        config.env.deadline = _HUMAN_DEADLINE_SECONDS
    env = plan.env = make_env(config)
    bind_default_roles(config, env)
    if plan.person:
        _bind_person(plan, plan.person)
    if plan.stage == "agreement" and isinstance(env, Mix):
        raise UserError("`medrl agreement` is for one task. Name it with experiment or env.name.")
    if plan.stage not in ("train", "sft", "eval", "play"):  # Scripts play the policy's part.
        if isinstance(env, Mix):
            raise UserError("Audit each task of a mix by itself: a trick that works in one would hide in the mean.")
        # The players are no part of the reward, so no model of theirs is needed, and an audit covers both.
        players = env.player_roles if isinstance(env, TwoPlayerEnv) else ()
        config.roles.update({name: {"kind": "policy"} for name in players})
    scripted = _stand_ins(plan) if stand_ins else []
    scripted += find_task(env.config.name).ungraded_roles if plan.stage == "agreement" else ()
    if plan.stage != "sft":
        with collecting(problems):
            played = {name: Role(kind="scripted") if name in scripted else role for name, role in roles(config).items()}
            problems += list(rules.role_problems(config, env, played, plan.person)) or role_setting_problems(plan)
            for name, role in roles(config).items():
                toolbox(config, name, role)
            plan.warnings += stand_in_warnings(config, env) if scored and not plan.person else ()
    return scripted


def _bind_person(plan: Plan, name: str) -> None:
    if name not in plan.env.roles:
        raise UserError(f"--role {name} is no role of this task, which has: {', '.join(plan.env.roles)}.")
    if [each for each, role in roles(plan.config).items() if role.kind == "policy"] == [name]:
        raise UserError(f"The {name} is the policy's only role. Leave out --role to play it.")
    OmegaConf.update(plan.config, f"roles.{name}", {"kind": "scripted"}, merge=False, force_add=True)


def _resolve_models_and_machines(plan: Plan, scored: bool) -> None:
    config, rollout = plan.config, plan.config.actor_rollout_ref.rollout
    (resolve_training_models if plan.trains else resolve_evaluation_models)(plan)
    if plan.trains:
        resolve_scaling(plan)
        resolve_optimisers(config)
    resolve_qlora(plan)
    if plan.trains or plan.stage == "eval":
        resolve_vision(plan)
    choose_scorers(config, plan.env, plan.cases if scored else ())
    plan.scorer_files = fetch_scorers(config, plan.stage)
    if chosen := scoring_models(config, plan.stage):
        plan.notes.append(f"Scoring models: {', '.join(chosen.names)}.")
    plan.env = make_env(config)  # The model and the scorers have set some of its keys.
    resolve_token_caps(plan, scored)
    if plan.trains:
        fit_micro_batches(plan)
        # Or vLLM would want memory for the model's whole context.
        rollout.max_model_len = rollout.max_model_len or config.data.max_prompt_length + config.data.max_response_length
    resolve_placement(plan)
    if plan.trains:
        resolve_attention(plan)
    resolve_repeatable(plan)


def _without_scoring(plan: Plan) -> None:
    """Set up `medrl predict`: only the roles that answer are played, and no scoring model is loaded."""
    config, answers = plan.config, find_task(plan.env.config.name).prediction_role
    for name, role in roles(config).items():
        config.roles[name].kind = "policy" if role.kind == "policy" or name == answers else None
    OmegaConf.update(config, "unscored", True, force_add=True)


def _stand_ins(plan: Plan) -> list[str]:
    replaced = [name for name, role in plan.config.roles.items() if role and role.get("kind") in ("served", "api")]
    for name in replaced:
        if (name not in plan.env.scripted_roles and name in plan.env.roles) or name in judge_roles(plan.env):
            raise UserError(f"This task has no script for the {name}. Add --with_models.")
    return replaced


def _bind_stand_ins(plan: Plan, replaced: Sequence[str]) -> None:
    for name in replaced:
        plan.config.roles[name].kind = "scripted"
    if replaced and plan.stage == "audit":
        plan.notes.append(
            f"Scripts stand in for the {' and the '.join(replaced)}. Whether a model can be fooled, "
            "only --with_models shows."
        )
