"""Name runs by the settings in which they differ, so that a sweep's runs are never taken for repeats of one."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_ext.reporting.datasets import RunData, data_of, distinct_names, partition
from verl_ext.runs.changes import result_settings
from verl_ext.runs.run_folder import read_config, read_run

_POLICY = "actor_rollout_ref.model.path"
_DATA_KEYS = ("data.train_files", "data.val_files", "data.val_max_samples")
_ADDED_BY_USERS = re.compile(r"(kwargs|_config|params)\.(?<!fsdp_config\.)|\b(env|roles|policy)\.")
_MAX_NAMED = 4

Settings = dict[str, Any]


@dataclass(frozen=True)
class _Run:
    task: str
    settings: Settings
    """All settings that can change the run's result, except its seed, its data and its initial weights."""
    repeat: tuple[Any, ...]
    """The run's seed and held-out data, and those of the run that trained its model."""
    model: tuple[str, str] | None
    """The fingerprint and the name of the run's local model."""
    data: RunData
    training: RunData | None
    """The data of the run that trained the model in question, if that is known."""


def _read(folder: Path, depth: int = 0) -> _Run:
    described, config = read_run(folder), read_config(folder)
    data = data_of(folder, described, config)
    hashes, command, models = described["fingerprints"], described["command"], described.get("models", {})
    found = result_settings(config, command, hashes)
    settings = {key: value for key, value in found.items() if key not in _DATA_KEYS and not key.endswith("seed")}
    settings |= {key: Path(name).name for key, name in models.items() if key.startswith("roles.")}
    repeat: tuple[Any, ...] = (config["seed"], hashes["data.val_files"])
    model, training = None, data if command in ("train", "sft") else None
    if _POLICY in models:
        model = hashes[_POLICY], models[_POLICY]
        settings = {key: value for key, value in settings.items() if key not in (_POLICY, "critic.model.path")}
        settings["base_model"] = described.get("base_model")
        weights = Path(config["actor_rollout_ref"]["model"]["path"])
        origin = next((run for run in weights.parents[:3] if (run / "run.json").exists()), None)
        if origin and command == "eval" and not depth:
            trained = _read(origin, depth + 1)
            settings |= {f"trained.{key}": value for key, value in trained.settings.items()}
            repeat, training = repeat + trained.repeat, trained.training
    return _Run(str(config["env"]["name"]).rpartition(":")[2], settings, repeat, model, data, training)


def differing(folders: Sequence[Path], by_models: bool = True) -> list[Settings]:
    """Return each run's values of what some runs differ in: task, data and settings. Seeds and folds do not count.

    Without `by_models`, nor do other weights, which the exports of several seeds have.
    """
    if len(folders) < 2:
        return [{} for _ in folders]
    runs = list(map(_read, folders))
    # Tasks differ in most of their settings, so these are compared within a task.
    tasks = {run.task for run in runs}
    found = {task: iter(_within_task([run for run in runs if run.task == task], by_models)) for task in tasks}
    return [({"task": run.task} if len(tasks) > 1 else {}) | next(found[run.task]) for run in runs]


def _scored_alike(one: _Run, other: _Run) -> bool:
    return one.data.held_out.equals(other.data.held_out) or one.data.is_fold_with(other.data)


def _trained_alike(one: _Run, other: _Run) -> bool:
    if one.training is None or other.training is None:
        return one.training is other.training
    folds = one.data.is_fold_with(other.data) or one.training.is_fold_with(other.training)
    return folds or one.training.train.equals(other.training.train)


def _data_columns(runs: Sequence[_Run]) -> dict[str, list[Any]]:
    """Name each run's held-out data and, if that leaves runs together that learnt from different data, that too."""
    scored, trained = partition(runs, _scored_alike), partition(runs, _trained_alike)
    columns: dict[str, list[Any]] = {"data.val_files": distinct_names([run.data.held_out for run in runs], scored)}
    if len(set(zip(scored, trained, strict=True))) > len(set(scored)):
        names = distinct_names([(run.training or run.data).train for run in runs], trained)
        columns["data.train_files"] = [run.training and name for run, name in zip(runs, names, strict=True)]
    return columns


def _within_task(runs: Sequence[_Run], by_models: bool) -> list[Settings]:
    trained_on = [(run.training or run.data).train.fingerprint for run in runs]
    columns = _data_columns(runs)
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        # A key that only some have was added by a user, or else by a later release, which is no difference.
        if all(key in run.settings for run in runs) or _ADDED_BY_USERS.search(key):
            columns[key] = [run.settings.get(key) for run in runs]
        # An epoch has another number of steps in each fold.
        if key.endswith("training_steps"):
            lengths = {(data, run.settings.get(key)) for data, run in zip(trained_on, runs, strict=True)}
            if len(lengths) == len(set(trained_on)):
                columns.pop(key, None)
    # Seeds and folds may each have a model of their own. Runs with the same seed and fold must not.
    models: dict[str, set[str | None]] = {}
    for run in runs:
        models.setdefault(repr((run.repeat, run.settings)), set()).add(run.model and run.model[0])
    if by_models and any(len(own) > 1 for own in models.values()):
        columns["model"] = [run.model and run.model[1] for run in runs]
    # Other keys repeat a setting by interpolation, and its own is the shortest.
    by_values = {repr(columns[key]): key for key in sorted(columns, key=len, reverse=True)}
    keys = [key for key in columns if by_values[repr(columns[key])] == key and len(set(map(repr, columns[key]))) > 1]
    return [{key: columns[key][number] for key in keys} for number in range(len(runs))]


def name_of(settings: Settings) -> str:
    """Return a name such as `lr=1e-05, n=8`. A key's last part stands for it, where that is unambiguous."""
    ends = [key.rpartition(".")[2] for key in settings]
    named = [
        f"{end if ends.count(end) == 1 else key}={value if isinstance(value, str) else json.dumps(value)}"
        for end, (key, value) in zip(ends, settings.items(), strict=True)
    ]
    return ", ".join(named[:_MAX_NAMED]) + f", and {len(named) - _MAX_NAMED} more" * (len(named) > _MAX_NAMED)


def runs_in(folder: Path) -> list[Path]:
    """Return the run in `folder`, or else those in its subfolders, as `--multirun` leaves them."""
    if (folder / "run.json").exists():
        return [folder]
    return sorted((file.parent for file in folder.glob("*/run.json")), key=lambda run: (len(run.name), run.name))
