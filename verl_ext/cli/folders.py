"""Give a run its folder: a new one, or the one in which it resumes."""

import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from data_builders.output import close_to_others
from data_builders.writer import sha256
from envs.core.errors import UserError
from envs.core.mix import tasks_of
from verl_ext.planning.fingerprints import fingerprints
from verl_ext.planning.plan import Plan
from verl_ext.registry import find_task
from verl_ext.runs import changes, checkpoints, run_folder
from verl_ext.runs.episode_store import played_episodes
from verl_ext.settings.sections import file_list


def name_folders(plans: Sequence[Plan]) -> None:
    """Check and resolve each `run_dir` that the user has set, before any of the runs starts."""
    for plan in plans:
        if plan.config.run_dir is not None:
            resumes = plan.stage in ("train", "sft", "eval") and plan.tree.trainer.resume_mode != "disable"
            plan.config.run_dir = str(
                run_folder.choose(Path(str(plan.config.run_dir)), plan.stage if resumes else None)
            )


@contextmanager
def open_run(plan: Plan, built_sample: Path, force: bool) -> Iterator[tuple[Path, int]]:
    """Lock the run's folder and write its description. Yield it with the training step that the run has reached."""
    config, tree = plan.config, plan.tree
    name = "-".join(filter(None, [config.experiment or "run", plan.stage if plan.stage != "train" else None]))
    try:
        folder = Path(config.run_dir) if config.run_dir else run_folder.fresh(name)
    except OSError as error:
        raise UserError(f"Cannot make a run's folder under runs/: {error.strerror}. Set run_dir.") from error
    config.run_dir = str(folder)
    tree.trainer.experiment_name = tree.trainer.experiment_name or name
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(run_folder.locked(folder))
            close_to_others(folder)
            now = datetime.now(UTC).isoformat(timespec="seconds")
            hashes = fingerprints(plan)
            details: dict[str, Any] = {"command": plan.stage, "started": now, "fingerprints": hashes}
            details |= {"models": plan.models, "base_model": plan.base_model, "id": secrets.token_hex(8)}
            details |= {"fitted": plan.fitted} if plan.fitted else {}
            details["displays"] = [asdict(find_task(each.config.name).display) for each in tasks_of(plan.env).values()]
            step = 0
            if run_folder.has_results(folder):
                earlier = run_folder.read_run(folder)
                step, forced = _prepare_resume(plan, folder, hashes, force)
                resumed = [*earlier.get("resumed", []), {"at": now, "step": step, "forced": forced}]
                details |= {key: earlier[key] for key in ("started", "id", "fitted") if key in earlier}
                details["resumed"] = resumed
            _keep_sample(plan, built_sample, folder / "data")
            files = [file for key in ("train_files", "val_files") for file in file_list(tree.data[key])]
            details["data"] = {file: sha256(Path(file)) for file in files}
            run_folder.describe(folder, OmegaConf.to_container(config, resolve=True), details)
        except OSError as error:
            raise UserError(f"Cannot write to the run's folder {folder}: {error}") from error
        print(f"Run folder: {folder}")
        yield folder, step


def _prepare_resume(plan: Plan, folder: Path, hashes: dict[str, str], force: bool) -> tuple[int, list[str]]:
    """Prepare to resume, and return the step and the forced changes. No file is touched until all checks pass."""
    log = folder / run_folder.INTERACTIONS
    played = sum(1 for _ in played_episodes(log)) if plan.stage == "eval" else 0
    wanted = len(plan.cases) * plan.config.actor_rollout_ref.rollout.val_kwargs.n
    finished = bool(played) and (played >= wanted or (folder / run_folder.SUMMARY).exists())
    found = changes.since(folder, plan.config, plan.stage, plan.overridden, hashes, finished)
    progress = checkpoints.latest(folder)
    if progress and (binding := [change.text for change in found if not change.can_be_forced]):
        raise _refusal(f"The checkpoint in {folder} does not fit, even with --force. Name a new run_dir.", binding)
    # A wrong model name fails every episode, and leaves nothing that the right one could be mixed with.
    nothing_played = plan.stage == "eval" and not played
    if found and not force and not nothing_played:
        advice = f"The run in {folder} had other settings. Name a new run_dir, or add --force to go on with these."
        raise _refusal(advice, [change.text for change in found])
    rescored = any(change.alters_scores for change in found)
    if plan.stage != "eval":
        _require_resumable(plan, folder, progress)
        checkpoints.rewind(folder, forget_best_score=rescored)
        if rescored and progress and progress.best_step:
            kept = checkpoints.step_folder(folder, progress.best_step)
            plan.notes.append(f"The scoring has changed, so a new best is chosen. The earlier one is kept in {kept}")
        if progress is None:
            plan.notes.append("This run had saved no checkpoint, so it starts again.")
        elif progress.step < plan.tree.trainer.total_training_steps:
            plan.notes.append(f"Resuming after step {progress.step}.")
    elif not nothing_played and any(change.alters_episodes for change in found):
        run_folder.cut_log(log, 0)
        plan.notes.append(f"All is played again. The earlier episodes are in {run_folder.INTERACTIONS}.discarded.")
    if rescored:
        run_folder.cut_log(folder / run_folder.BASELINES, 0)
    forced = [] if nothing_played else [change.text for change in found]
    plan.notes += [f"Forced: {text}" for text in forced]
    return progress.step if progress else 0, forced


def _refusal(advice: str, changed: Sequence[str]) -> UserError:
    return UserError("\n  - ".join([advice, *changed]))


def _require_resumable(plan: Plan, folder: Path, progress: checkpoints.Progress | None) -> None:
    total, earlier = plan.tree.trainer.total_training_steps, run_folder.read_config(folder)
    if progress is None:
        if plan.stage == "train" and earlier["trainer"]["save_freq"] <= 0:
            raise UserError(f"The run in {folder} saved no checkpoints, and cannot go on. Name a new run_dir.")
    elif progress.step > total:
        raise UserError(f"The run in {folder} has reached step {progress.step}, and cannot be cut to {total} steps.")
    elif progress.step < total:
        saved: Any = checkpoints.step_folder(folder, progress.step)
        if not all(any(saved.glob(f"**/{part}_world_size_*.pt")) for part in ("model", "optim", "extra_state")):
            raise UserError(
                f"{saved} lacks the weights, the optimiser or the random state (see checkpoint.save_contents), and "
                "cannot be resumed. Export it, and start a new run from the export."
            )
        checkpoints.require_whole(folder, progress.step)


def _keep_sample(plan: Plan, built: Path, kept: Path) -> None:
    """Copy the built-in sample into the run's folder and point the config at it, so that the run keeps its data."""
    if built.exists():
        shutil.copytree(built, kept, dirs_exist_ok=True)
        for key in ("train_files", "val_files"):
            files = map(Path, file_list(plan.tree.data[key]))
            plan.tree.data[key] = [
                str(kept / file.relative_to(built.resolve()) if file.is_relative_to(built.resolve()) else file)
                for file in files
            ]
