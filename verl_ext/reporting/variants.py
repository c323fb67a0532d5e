"""How runs differ in task, data and settings, so that a sweep's runs are never taken for repeats of one.

Two runs' data are the same cases, folds of one data set, or neither. Ids and names cannot tell, since many data sets
number their cases from 0, so files that differ are compared by content.
"""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from data_builders.images.decoding import BadImage
from data_builders.loader import stored_rows
from data_builders.splits import SPLITS
from data_builders.writer import sha256
from envs.core.errors import UserError
from verl_ext.runs.resuming import result_settings
from verl_ext.runs.run_folder import data_file, read_config, read_run
from verl_ext.settings.sections import file_list

_MAX_ODD_SHARE = 0.05
"""The share of a fold's cases that may have a duplicate in another fold, or be missing from that fold's data set."""
Item = TypeVar("Item")
_POLICY = "actor_rollout_ref.model.path"
_DATA_KEYS = ("data.train_files", "data.val_files", "data.val_max_samples")
_ADDED_BY_USERS = re.compile(r"(kwargs|_config|params)\.(?<!fsdp_config\.)|\b(env|roles|policy)\.")
_MAX_NAMED = 4
Settings = dict[str, Any]


class _Row(NamedTuple):
    id: str
    split: str | None
    content: str
    subject: str
    """The row's first image, or else its content. A task may ask about an image otherwise in training."""


@dataclass(frozen=True)
class Files:
    """The data files that one key of a run's config names."""

    fingerprint: str
    name: str
    places: Sequence[tuple[str | None, Sequence[Path]]]
    """Each file's SHA-256, and where it may be: where it was, or moved together with the run's folder."""

    @cached_property
    def found(self) -> dict[Path, str] | None:
        """Each file's SHA-256 by its path, or None if one is gone or has changed."""
        found = {}
        for digest, paths in self.places:
            with suppress(StopIteration, OSError):
                found[next(path for path in paths if path.is_file() and sha256(path) == digest)] = str(digest)
        return found if len(found) == len(self.places) else None

    @cached_property
    def rows(self) -> list[_Row]:
        return _readable_rows(self.found or {})

    @cached_property
    def by_id(self) -> dict[str, set[str]]:
        found = defaultdict(set)
        for row in self.rows:
            found[row.id].add(row.content)
        return dict(found)

    def equals(self, other: "Files") -> bool:
        return self.fingerprint == other.fingerprint or bool(self.rows and self.by_id == other.by_id)

    def agrees_with(self, other: "Files") -> bool:
        """Return whether every id that both have is known to stand for the same case."""
        if self.fingerprint == other.fingerprint:
            return True
        return bool(self.rows and other.rows) and all(
            other.by_id.get(id_, own) == own for id_, own in self.by_id.items()
        )


@dataclass(frozen=True)
class RunData:
    """A run's training and held-out files."""

    train: Files
    held_out: Files

    @cached_property
    def _subjects(self) -> set[str]:
        """What the whole data set holds: the run's files, and the other splits beside them."""
        files = (self.train.found or {}) | (self.held_out.found or {})
        beside = {
            file.with_name(f"{'sft_' * file.name.startswith('sft_')}{split}.parquet")
            for file in files
            for split in (*SPLITS, "rl_train")
        }
        files |= {file: sha256(file) for file in beside - files.keys() if os.access(file, os.R_OK)}
        return {row.subject for row in _readable_rows(files)}

    def is_fold_with(self, other: "RunData") -> bool:
        """Return whether the two hold out different cases of one data set, as one split, and train on the rest."""
        if self.train.fingerprint == other.train.fingerprint or self.held_out.fingerprint == other.held_out.fingerprint:
            return False
        return self._lies_in(other) and other._lies_in(self)

    def _lies_in(self, other: "RunData") -> bool:
        own, theirs = self.held_out.rows, other.held_out.rows
        if not own or {row.split for row in own} != {row.split for row in theirs}:
            return False
        contents, allowed = {row.content for row in theirs}, _MAX_ODD_SHARE * len(own)
        return (
            not any(row.content in other.held_out.by_id.get(row.id, ()) for row in own)
            and sum(row.content in contents for row in own) <= allowed
            and sum(row.subject not in other._subjects for row in own) <= allowed
        )


def data_of(folder: Path, described: Mapping[str, Any], config: Mapping[str, Any]) -> RunData:
    """Return the data of a run with this run.json and config. No data file is read until it is needed."""
    data = (config["sft"] if described["command"] == "sft" else config)["data"]

    def places(file: str) -> tuple[str | None, list[Path]]:
        moved = folder.resolve() / os.path.relpath(file, config.get("run_dir") or folder)
        return described.get("data", {}).get(file), [data_file(folder, file), Path(os.path.normpath(moved))]

    def files(key: str) -> Files:
        paths = file_list(data[key])
        name = ",".join(str(Path(*Path(file).parts[-2:])) for file in paths)
        return Files(described["fingerprints"][f"data.{key}"], name, list(map(places, paths)))

    return RunData(files("train_files"), files("val_files"))


def differing(folders: Sequence[Path], by_models: bool = True) -> list[Settings]:
    """Return each run's values of what some runs differ in: task, data and settings. Seeds and folds do not count.

    Without `by_models`, nor do other weights, which the exports of several seeds have.
    """
    if len(folders) < 2:
        return [{} for _ in folders]
    runs = list(map(_read_run, folders))
    # Tasks differ in most of their settings, so these are compared within a task.
    tasks = {run.task for run in runs}
    found = {task: iter(_within_task([run for run in runs if run.task == task], by_models)) for task in tasks}
    return [({"task": run.task} if len(tasks) > 1 else {}) | next(found[run.task]) for run in runs]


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


def partition(items: Sequence[Item], together: Callable[[Item, Item], bool]) -> list[int]:
    """Return for each item the place of its group's first. An item joins the first group with all of which it goes."""
    groups: dict[int, list[Item]] = {}
    firsts = []
    for place, item in enumerate(items):
        first = next((at for at, members in groups.items() if all(together(item, each) for each in members)), place)
        groups.setdefault(first, []).append(item)
        firsts.append(first)
    return firsts


def distinct_names(files: Sequence[Files], firsts: Sequence[int]) -> list[str]:
    """Name each group of a partition by its first's files, and by a number if another group's have that name too."""
    names = {first: files[first].name for first in firsts}
    for number, first in enumerate(list(names), 1):
        if sum(files[each].name == files[first].name for each in names) > 1:
            names[first] += f" ({number})"
    return [names[first] for first in firsts]


@lru_cache(maxsize=64)
def _rows(file: Path, digest: str) -> list[_Row]:
    """Read a built file. Its `digest` keeps a file that was rebuilt out of the cache."""
    found = []
    for row in stored_rows([str(file)]):
        info, images = (
            row.get("extra_info") or {},
            [hashlib.sha256(each.read()).hexdigest() for each in row.get("images")],
        )
        # A parquet column gives each row the fields of all, as nulls, and a later release may add empty ones.
        fields = {name: value for name, value in (row.get("reward_model") or {}).items() if value}
        text = json.dumps([row.get("ability"), fields or row.get("messages"), images], sort_keys=True, default=str)
        name, content = str(info.get("sample_id", info.get("index"))), hashlib.sha256(text.encode()).hexdigest()
        found.append(_Row(name, info.get("split"), content, [*images, content][0]))
    return found


def rows_of(files: Sequence[str]) -> list[_Row]:
    """Return the id, split and content's hash of each row in these built files."""
    return _readable_rows({Path(file): sha256(Path(file)) for file in files})


def _readable_rows(files: Mapping[Path, str]) -> list[_Row]:
    """Return the files' rows, or none if one cannot be read. Nothing is then known to be the same case."""
    try:
        return [row for file, digest in files.items() for row in _rows(file, digest)]
    except (UserError, BadImage):
        return []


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


def _read_run(folder: Path, depth: int = 0) -> _Run:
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
            trained = _read_run(origin, depth + 1)
            settings |= {f"trained.{key}": value for key, value in trained.settings.items()}
            repeat, training = repeat + trained.repeat, trained.training
    return _Run(str(config["env"]["name"]).rpartition(":")[2], settings, repeat, model, data, training)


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
