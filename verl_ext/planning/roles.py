"""Refuse a role's player or setting that would give a wrong score, or have no effect."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from data_builders.writer import sha256
from envs.core import Case, Env
from envs.core.errors import UserError
from envs.core.mix import Mix, cases_of, tasks_of
from verl_ext.planning.plan import Plan
from verl_ext.planning.tasks import default_kinds, model_hint, stand_ins
from verl_ext.registry import BUILT_IN
from verl_ext.runs.run_folder import read_run

_KINDS_THAT_READ = {
    setting: kinds
    for kinds, settings in {
        ("policy", "served", "api"): ("max_tokens", "top_p", "top_k", "tools", "max_tool_calls", "tool_timeout"),
        ("policy", "served"): ("tool_format", "tools_in_prompt"),
        ("served", "api"): ("model", "temperature", "reuse_replies"),
        ("served",): ("placement", "replicas", "tensor_parallel_size", "gpu_memory_utilization", "quantization"),
        ("api",): ("url", "api_key_env", "concurrency", "timeout", "retries", "params"),
    }.items()
    for setting in settings
}


def refuse_stand_ins(plan: Plan, cases: Sequence[Case]) -> None:
    """Refuse to score any case but the sample's with a stand-in. A stored training run goes on as it began."""
    for name in stand_ins(plan.config, plan.env) if plan.stage != "audit" else ():
        if plan.trains and plan.stored.get(f"roles.{name}.kind") == "scripted" and _has_its_first_data(plan):
            continue
        for key, task in tasks_of(plan.env).items():
            if name != plan.person and name in task.roles and (real := _outside_sample(task, cases_of(key, cases))):
                raise UserError(
                    f"The scripted {name} only matches words, and can rank a harmful reply first. It serves the "
                    f"built-in sample and `medrl audit`, and case {real.id} is not from the sample. {model_hint(name)}"
                )


def _has_its_first_data(plan: Plan) -> bool:
    stored = read_run(Path(plan.config.run_dir).expanduser())["data"].values()
    return all(sha256(Path(file)) in stored for key in ("train_files", "val_files") for file in plan.config.data[key])


def _outside_sample(task: Env[Any], cases: Sequence[Case]) -> Case | None:
    """Return the first case that is not from the task's sample. A user's task has its `sample_cases`."""
    own = {case.id: case.model_dump(exclude={"images"}) for case in task.sample_cases()}
    source = task.sample_source or f"{task.ability}-sample"
    real = (case for case in cases if not case.is_from(source))
    return next((case for case in real if own.get(case.id) != case.model_dump(exclude={"images"})), None)


def role_setting_problems(plan: Plan) -> Iterator[str]:
    """Yield the roles' settings that would have no effect, or that the tasks of a mix leave open."""
    keys = (key for key in plan.overridden if key.startswith("roles."))
    typed = {
        tuple(key.split(".")[1:3]) for key in keys if plan.stored.get(key, ...) != OmegaConf.select(plan.config, key)
    }
    for name, role in plan.config.roles.items():
        kind = role.get("kind")
        for setting, kinds in _KINDS_THAT_READ.items():
            if (name, setting) in typed and role.get(setting) and kind not in kinds:
                now = f"has kind={kind}" if kind else "has no kind, so nobody plays it"
                yield (
                    f"roles.{name}.{setting} would have no effect: the {name} {now}. "
                    f"Leave it out, or set roles.{name}.kind to {' or '.join(kinds)}."
                )
    for key, task in tasks_of(plan.env).items() if isinstance(plan.env, Mix) and not plan.resumes else ():
        wanted = {} if task.config.name in BUILT_IN else default_kinds(task)
        for name in task.required_roles():
            kind = plan.config.roles.get(name, {}).get("kind")
            if kind == "scripted" and name not in (*task.scripted_roles, plan.person):
                yield f"{key} has no script for the {name}, whom its tasks share. Set roles.{name}.kind to another."
            elif wanted.get(name, kind) != kind and (name, "kind") not in typed and name != plan.person:
                yield (
                    f"{key} has the {name} as {wanted[name]}, and another task as {kind or 'nobody'}. They share that "
                    f"role, so choose with roles.{name}.kind, or rename it in your task."
                )
