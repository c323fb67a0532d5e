"""`medrl train` and `medrl sft` plan and start their runs here, and `medrl check` tests a plan without starting it."""

import contextlib
import io
import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from omegaconf import OmegaConf

from envs.core.errors import RunFailed, UserError
from verl_ext.cli.episodes import load_scorers
from verl_ext.cli.finalize import describe_checkpoints, disk_is_full, warn_of_faults, write_run_report
from verl_ext.cli.folders import name_folders, open_run
from verl_ext.cli.machines import require_machines, review_machines
from verl_ext.cli.reward_trial import try_custom_rewards
from verl_ext.cli.supervisor import RunStopped, supervise
from verl_ext.cpu.environment import logical_gpus
from verl_ext.planning import asynchronous
from verl_ext.planning.build import make_plan
from verl_ext.planning.environment import NO_TELEMETRY, platform_variables, process_variables
from verl_ext.planning.hardware import core_count
from verl_ext.planning.overrides import runs_of
from verl_ext.planning.plan import Plan
from verl_ext.planning.scaling import describe_scaling
from verl_ext.planning.token_caps import describe_token_caps
from verl_ext.reporting.console import RunDisplay, printable
from verl_ext.runs.run_folder import METRICS, read_run
from verl_ext.settings.sections import Stage, episode_workers, roles
from verl_ext.startup import quick_imports


def start_runs(arguments: Sequence[str], stage: Stage, multirun: bool, force: bool) -> None:
    os.environ.update(NO_TELEMETRY)
    with tempfile.TemporaryDirectory(prefix="medrl-") as temporary:
        runs = runs_of(arguments, multirun)
        scratches = [Path(temporary, str(number)) for number in range(len(runs))]
        # A mistake in the last of a sweep is found before the first has run.
        plans = [make_plan(run, stage, scratch / "data") for run, scratch in zip(runs, scratches, strict=True)]
        name_folders(plans)
        for plan in plans:
            review_machines(plan)
        if problems := [problem for plan in plans for problem in plan.machine_problems]:
            raise UserError(*dict.fromkeys(problems))
        for plan, scratch in zip(plans, scratches, strict=True):
            scratch.mkdir(exist_ok=True)
            _start(plan, scratch, force)


def _start(plan: Plan, scratch: Path, force: bool) -> None:
    steps = plan.tree.trainer.total_training_steps
    with open_run(plan, scratch / "data", force) as (folder, done):
        if done == steps:
            print(f"This run has done its {steps} steps. Raise trainer.total_training_steps to go on.")
            return
        OmegaConf.save(OmegaConf.create(OmegaConf.to_container(plan.config, resolve=True)), scratch / "config.yaml")
        _print_plan(plan)
        environments = process_variables(plan.config, plan.stage, scratch, read_run(folder)["id"])
        try:
            with RunDisplay(steps, done) as display:
                supervise(plan.stage, scratch / "config.yaml", environments, folder, display.show)
        except RunFailed as error:
            cause = f"The disk of {folder} is full, or its quota used up." if disk_is_full(folder) else error
            left = describe_checkpoints(folder)
            if cause is error and (folder / METRICS).exists():
                write_run_report(folder)
            raise RunFailed(f"{cause}\n{left}") from None
        except RunStopped:
            raise RunStopped(describe_checkpoints(folder)) from None
        write_run_report(folder)
        warn_of_faults(folder)
    print(f"Done. Results are in {folder}")


def _print_plan(plan: Plan) -> None:
    config, tree = plan.config, plan.tree
    model = next(iter(plan.models.values()))
    batch = f"{tree.data.train_batch_size} dialogues"
    nodes = f" on each of {tree.trainer.nnodes} nodes" if tree.trainer.nnodes > 1 else ""
    lines = [f"Hardware: {config.hardware}, {tree.trainer.n_gpus_per_node} rank(s){nodes}", f"Model: {model}"]
    if plan.stage == "train":
        rollouts = config.actor_rollout_ref.rollout.n
        batch = f"{tree.data.train_batch_size} cases x {rollouts} rollouts, {config.algorithm.adv_estimator}"
        role_lines = [plan.describe_role(name) for name in roles(config)]
        lines.append(f"Roles: {'; '.join(role_lines)} (rollout back end: {config.actor_rollout_ref.rollout.name})")
        lines += asynchronous.describe(config)
        if (workers := episode_workers(config)) > 1:
            lines.append(f"Episodes: played by {workers} workers on this node")
    steps = tree.trainer.total_training_steps
    lines.append(f"Training: {steps} steps of {batch}, from {plan.rows['train_files']} rows")
    lines += [*describe_scaling(plan), describe_token_caps(plan)]
    print(printable("\n".join([*lines, *plan.remarks])), flush=True)


def check_run(arguments: Sequence[str], stage: Stage) -> None:
    os.environ.update(NO_TELEMETRY)
    with tempfile.TemporaryDirectory(prefix="medrl-") as temporary:
        plan = make_plan(arguments, stage, Path(temporary, "data"))
        name_folders([plan])
        review_machines(plan)
        lacking = require_machines(plan)
        os.environ.update(platform_variables(plan.config, 1, core_count()) | {"VERL_LOGGING_LEVEL": "ERROR"})
        os.environ.update(logical_gpus(1) if plan.config.hardware == "cpu" else {})
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            with quick_imports():
                from verl_ext.trainer import preflight
            plan.warnings += preflight.check(plan.config, stage)
        try_custom_rewards(plan, load_scorers(plan, only_to_check=True))
    if plan.short_caps:
        raise UserError(*plan.short_caps)
    _print_plan(plan)
    print("\n".join([*lacking, "The config, the data and the models are in order."]))
