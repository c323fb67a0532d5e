"""Build the environment that a config describes, which may be a mix of several tasks."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from data_builders.loader import at_most
from envs.core import Case, Env, custom_rewards
from envs.core.env import LIMITS
from envs.core.errors import UserError
from envs.core.imaging import ImageEnv
from envs.core.mix import Mix, MixConfig, cases_of, tasks_of
from verl_ext.registry import BUILT_IN, MIX, find_task
from verl_ext.settings.sections import parsed, roles, section

_CASES_TO_REVIEW = 200

# A limit may follow another key, which an override has yet to set.
OmegaConf.register_new_resolver("highest_limit", lambda *each: None if None in each else max(each), replace=True)


def data_warnings(env: Env[Any], cases: Sequence[Case]) -> list[str]:
    own = ((task, at_most(cases_of(key, cases), _CASES_TO_REVIEW)) for key, task in tasks_of(env).items())
    return [warning for task, sample in own if sample for warning in task.data_warnings(sample)]


def data_problems(env: Env[Any], cases: Sequence[Case]) -> list[str]:
    own = ((task, cases_of(key, cases)) for key, task in tasks_of(env).items())
    return [problem for task, its in own if its for problem in task.data_problems(its)]


def stand_ins(config: DictConfig, env: Env[Any]) -> list[str]:
    """Return the roles that are played by a script which only stands in for a model."""
    declared = {name for task in tasks_of(env).values() for name in task.stand_in_roles}
    return [name for name, role in roles(config).items() if name in declared and role.kind == "scripted"]


def stand_in_warnings(config: DictConfig, env: Env[Any]) -> list[str]:
    warnings = []
    for name in stand_ins(config, env):
        if config.roles[name].get("model") or config.roles[name].get("url"):
            raise UserError(f"roles.{name} has a model, but its kind is scripted. {model_hint(name)}")
        warnings.append(
            f"The {name} is a script that matches words, so its scores are not those of a model. {model_hint(name)}"
        )
    return warnings


def model_hint(role: str) -> str:
    return f"Set roles.{role}.kind to served or api, with roles.{role}.model, and for an API roles.{role}.url."


def judge_roles(env: Env[Any]) -> set[str]:
    """Return the roles that custom rewards ask for a judgement."""
    rewards = (reward for each in (env, *tasks_of(env).values()) for reward in each.config.custom_rewards.values())
    return {reward.judge for reward in rewards if reward.judge}


def first_cases(env: Env[Any], cases: Sequence[Case]) -> dict[str, Case]:
    """Return the first case of each task that has one, by its key in `tasks_of`."""
    return {key: case for key in tasks_of(env) for case in cases_of(key, cases)[:1]}


def make_env(config: DictConfig) -> Env[Any]:
    if config.env.name is None:
        raise UserError(f"No task was chosen. Add experiment={', '.join(BUILT_IN)}, or env.name=FILE.py:Class.")
    if config.env.name == MIX:
        tasks = {key.removeprefix("env.tasks."): _task(config, key) for key in task_sections(config)}
        env: Env[Any] = Mix(section(config, "env", MixConfig), tasks)
    else:
        env = find_task(str(config.env.name)).env_class(task_config(config, "env"))
    custom_rewards.check(env)
    return env


def task_config(config: DictConfig, key: str) -> Any:
    """Return the parsed settings of the task at `key`. A task in a mix shares the mix's limits."""
    own: Any = OmegaConf.to_container(OmegaConf.select(config, key), resolve=True)
    kind = find_task(str(own.get("name")), f"{key}.name").env_class
    if key != "env":
        weight = own.pop("weight", None)
        own |= {name: config.env[name] for name in LIMITS}
        if type(weight) not in (int, float) or not 0 < weight < math.inf or kind is Mix:
            raise UserError(f"{key} must be a single task, with a weight above 0.")
    return parsed(own, key, kind.config_type)


def _task(config: DictConfig, key: str) -> Env[Any]:
    settings = task_config(config, key)
    custom_rewards.check(env := find_task(settings.name).env_class(settings))
    return env


def task_sections(config: DictConfig) -> dict[str, DictConfig]:
    """Return each task's config section, by its key: `env`, or `env.tasks.NAME` in a mix."""
    if config.env.name != MIX:
        return {"env": config.env}
    return {f"env.tasks.{name}": own for name, own in config.env.get("tasks", {}).items()}


def default_kinds(task: Env[Any]) -> dict[str, str]:
    """Give each required role its script, if it has one. The policy gets the first role that has none."""
    required = task.required_roles()
    lead = [name for name in required if name not in task.scripted_roles][:1]
    return dict.fromkeys(lead, "policy") | {name: "scripted" for name in required if name in task.scripted_roles}


def bind_default_roles(config: DictConfig, env: Env[Any]) -> None:
    """Give each role without a kind its default one."""
    for task in tasks_of(env).values():
        with open_dict(config):
            for name, kind in default_kinds(task).items():
                if "kind" not in config.roles.setdefault(name, {}):
                    config.roles[name].kind = kind


def fill_in_tasks(config: DictConfig, env_files: Path) -> None:
    """Add the default keys and roles of a mix's built-in tasks."""
    config.env.name = config.env.name or MIX
    with open_dict(config):
        for name, given in config.env.tasks.items():
            given = {} if given is None else given if isinstance(given, DictConfig) else {"weight": given}
            kind = str(given.get("name", name))
            brought = OmegaConf.load(env_files / f"{kind}.yaml") if kind in BUILT_IN else OmegaConf.create()
            assert isinstance(brought, DictConfig)
            config.env.tasks[name] = OmegaConf.merge({"name": kind, "weight": 1}, brought.get("env", {}), given)
            for role, settings in brought.get("roles", {}).items():
                shared = _shared_defaults(config.roles[role], settings) if role in config.roles else settings
                config.roles[role] = shared
            if kind in BUILT_IN and issubclass(find_task(kind).env_class, ImageEnv):
                config.model = "${default_models.vision}"
                config.actor_rollout_ref.actor.freeze_vision_tower = True


def _shared_defaults(first: DictConfig, second: DictConfig) -> dict[str, Any]:
    """Return a role's defaults for two tasks, in either order: what one of them sets, and the higher token limit."""
    both: list[Any] = [OmegaConf.to_container(each) for each in (first, second)]
    shared = both[0] | both[1] | {key: value for key, value in both[0].items() if value is not None}
    limits = [each.get("max_tokens") for each in both]
    if all(isinstance(limit, int) for limit in limits):
        return shared | {"max_tokens": max(limits)}
    return shared | {"max_tokens": "${highest_limit:" + ",".join(str(limit or "null") for limit in limits) + "}"}
