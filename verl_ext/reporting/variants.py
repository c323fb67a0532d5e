"""Name runs by the settings in which they differ, so that a sweep's runs are never taken for repeats of one."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_ext.runs.changes import result_settings
from verl_ext.runs.run_folder import read_config, read_run

_POLICY = "actor_rollout_ref.model.path"
_OF_FOLDS = ("data.train_files", "data.val_files", "data.val_max_samples")
_ADDED_BY_USERS = re.compile(r"(kwargs|_config|params)\.(?<!fsdp_config\.)|\b(env|roles|policy)\.")
_MAX_NAMED = 4

Settings = dict[str, Any]


@dataclass(frozen=True)
class _Run:
    settings: Settings
    """All settings that can change the run's result, except its seed, its data and its initial weights."""
    repeat: tuple[Any, ...]
    """The run's seed and held-out data, and those of the run that trained its model."""
    inputs: dict[str, tuple[str, str]]
    """The fingerprint and the name of the run's model and, in training, of its training data."""
    trained_on: str


def _read(folder: Path, depth: int = 0) -> _Run:
    described, config = read_run(folder), read_config(folder)
    hashes, command, models = described["fingerprints"], described["command"], described.get("models", {})
    found = result_settings(config, command, hashes)
    settings = {key: value for key, value in found.items() if key not in _OF_FOLDS and not key.endswith("seed")}
    settings |= {key: Path(name).name for key, name in models.items() if key.startswith("roles.")}
    repeat: tuple[Any, ...] = (config["seed"], hashes["data.val_files"])
    inputs, trained_on = {}, hashes["data.train_files"]
    if command == "train":
        inputs["data.train_files"] = hashes["data.train_files"], ",".join(config["data"]["train_files"])
    if _POLICY in models:
        inputs["model"] = hashes[_POLICY], models[_POLICY]
        settings = {key: value for key, value in settings.items() if key not in (_POLICY, "critic.model.path")}
        settings["base_model"] = described.get("base_model")
        weights = Path(config["actor_rollout_ref"]["model"]["path"])
        origin = next((run for run in weights.parents[:3] if (run / "run.json").exists()), None)
        if origin and command == "eval" and not depth:
            trained = _read(origin, depth + 1)
            settings |= {f"trained.{key}": value for key, value in trained.settings.items()}
            repeat, trained_on = repeat + trained.repeat, trained.trained_on
    return _Run(settings, repeat, inputs, trained_on)


def differing(folders: Sequence[Path], by_inputs: bool = True) -> list[Settings]:
    """Return each run's values of the settings in which some runs differ. Seeds and folds do not count.

    Without `by_inputs`, nor do other weights or training data, which the exports of several seeds have.
    """
    if len(folders) < 2:
        return [{} for _ in folders]
    runs = list(map(_read, folders))
    columns: dict[str, list[Any]] = {}
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        # A key that only some have was added by a user, or else by a later release, which is no difference.
        if all(key in run.settings for run in runs) or _ADDED_BY_USERS.search(key):
            columns[key] = [run.settings.get(key) for run in runs]
        # An epoch has another number of steps in each fold.
        lengths = {(run.trained_on, run.settings.get(key)) for run in runs} if key.endswith("training_steps") else ()
        if lengths and len(lengths) == len({run.trained_on for run in runs}):
            columns.pop(key, None)
    # Seeds and folds may each have a model and data of their own. Runs with the same seed and fold must not.
    for key in dict.fromkeys(key for run in runs for key in run.inputs if by_inputs):
        contents: dict[str, set[Any]] = {}
        for run in runs:
            contents.setdefault(repr((run.repeat, run.settings)), set()).add(run.inputs.get(key, ("", ""))[0])
        if any(len(own) > 1 for own in contents.values()):
            columns[key] = [run.inputs.get(key, ("", None))[1] for run in runs]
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
