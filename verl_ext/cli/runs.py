"""`medrl train`, `medrl sft` and `medrl check`."""

import contextlib
import io
import os
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from omegaconf import OmegaConf

from data_builders.writer import sha256
from envs.core.errors import UserError
from verl_ext.cli.supervisor import supervise
from verl_ext.models.hub import base_model
from verl_ext.reporting import run_folder
from verl_ext.reporting.console import RunDisplay, printable
from verl_ext.settings.compose import Stage, sweep
from verl_ext.settings.environment import PRIVATE, platform_variables, process_variables
from verl_ext.settings.plan import Plan, make_plan
from verl_ext.settings.sections import file_list, roles
from verl_ext.startup import quick_imports


def start_runs(arguments: Sequence[str], stage: Stage, multirun: bool) -> None:
    os.environ.update(PRIVATE)
    with tempfile.TemporaryDirectory(prefix="medrl-") as temporary:
        runs = list(sweep(arguments)) if multirun else [list(arguments)]
        scratches = [Path(temporary, str(number)) for number in range(len(runs))]
        # A mistake in the last of a sweep is found before the first has run.
        plans = [make_plan(run, stage, scratch / "data") for run, scratch in zip(runs, scratches, strict=True)]
        for number, plan in enumerate(plans):
            if plan.machine_problems:
                raise UserError(*plan.machine_problems)
            if plan.config.run_dir is not None:
                requested = Path(str(plan.config.run_dir), str(number) if multirun else "")
                plan.config.run_dir = str(run_folder.choose(str(requested), ""))
        for plan, scratch in zip(plans, scratches, strict=True):
            scratch.mkdir(exist_ok=True)
            _start(plan, scratch)


def _start(plan: Plan, scratch: Path) -> None:
    config, tree = plan.config, plan.tree
    name = "-".join(filter(None, [config.experiment or "run", "sft" if plan.stage == "sft" else None]))
    folder = run_folder.choose(config.run_dir, name)
    config.run_dir = str(folder)
    tree.trainer.experiment_name = tree.trainer.experiment_name or name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _keep_sample(plan, scratch / "data", folder / "data")
        resolved = OmegaConf.to_container(config, resolve=True)
        files = [file for key in ("train_files", "val_files") for file in file_list(tree.data[key])]
        details = {
            "command": plan.stage,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "models": plan.models,
            "base_model": base_model(next(iter(plan.models.values()))),
            "data": {file: sha256(Path(file)) for file in files},
        }
        run_folder.describe(folder, resolved, details)
    except OSError as error:
        raise UserError(f"Cannot write to the run's folder {folder}: {error}") from error
    OmegaConf.save(OmegaConf.create(resolved), scratch / "config.yaml")

    print(f"Run folder: {folder}")
    _print_plan(plan)
    with RunDisplay(tree.trainer.total_training_steps) as display:
        environments = process_variables(config, plan.stage, scratch)
        supervise(plan.stage, scratch / "config.yaml", environments, folder, display.show)
    print(f"Done. Results are in {folder}")


def _keep_sample(plan: Plan, built: Path, kept: Path) -> None:
    """A run on the built-in sample keeps the files that it used."""
    if built.exists():
        shutil.copytree(built, kept, dirs_exist_ok=True)
        for key in ("train_files", "val_files"):
            files = map(Path, file_list(plan.tree.data[key]))
            plan.tree.data[key] = [str(kept / file.name if file.parent == built.resolve() else file) for file in files]


def _print_plan(plan: Plan) -> None:
    config, tree = plan.config, plan.tree
    model = next(iter(plan.models.values()))
    batch = f"{tree.data.train_batch_size} dialogues"
    lines = [f"Hardware: {config.hardware}, {tree.trainer.n_gpus_per_node} rank(s)", f"Model: {model}"]
    if plan.stage == "train":
        rollouts = config.actor_rollout_ref.rollout.n
        batch = f"{tree.data.train_batch_size} cases x {rollouts} rollouts, {config.algorithm.adv_estimator}"
        cast = [
            " ".join(filter(None, [f"{name}: {role.kind}", plan.models.get(f"roles.{name}.model")]))
            for name, role in roles(config).items()
        ]
        lines.append(f"Roles: {'; '.join(cast)} (rollout back end: {config.actor_rollout_ref.rollout.name})")
    lines.append(
        f"Training: {tree.trainer.total_training_steps} steps of {batch}, from {plan.rows['train_files']} rows"
    )
    print(printable("\n".join([*lines, *(f"Note: {note}" for note in plan.notes)])), flush=True)


def check_run(arguments: Sequence[str], stage: Stage) -> None:
    os.environ.update(PRIVATE)
    with tempfile.TemporaryDirectory(prefix="medrl-") as temporary:
        plan = make_plan(arguments, stage, Path(temporary, "data"))
        if plan.config.run_dir is not None:
            run_folder.choose(str(plan.config.run_dir), "")
        os.environ.update(platform_variables(plan.config, ranks=1) | {"VERL_LOGGING_LEVEL": "ERROR"})
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            with quick_imports():
                from verl_ext.trainer import preflight
            preflight.check(plan.config, stage)
    _print_plan(plan)
    for problem in plan.machine_problems:
        print(f"Not on this machine: {problem}")
    print("The config, the data and the models are in order.")
