"""Tell how the data of two runs are related: the same cases, folds of one data set, or neither.

Ids and names cannot tell, since many data sets number their cases from 0. So files that differ are compared by content.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from data_builders.images.pixels import BadImage
from data_builders.loader import stored_rows
from data_builders.splits import SPLITS
from data_builders.writer import sha256
from envs.core.errors import UserError
from verl_ext.runs.run_folder import data_file
from verl_ext.settings.sections import file_list

_MAX_ODD_SHARE = 0.05
"""This share of a fold's cases may have a duplicate in another fold, or be missing from that fold's data set."""
Item = TypeVar("Item")


class _Row(NamedTuple):
    id: str
    split: str | None
    content: str
    subject: str
    """The row's first image, or else its content. A task may ask about an image otherwise in training."""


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
    train: Files
    held_out: Files

    @cached_property
    def _subjects(self) -> set[str]:
        """What the whole data set holds: the run's files, and the other splits beside them."""
        files = (self.train.found or {}) | (self.held_out.found or {})
        beside = {
            file.with_name(f"{'sft_' * file.name.startswith('sft_')}{split}.parquet")
            for file in files
            for split in SPLITS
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


def _readable_rows(files: Mapping[Path, str]) -> list[_Row]:
    """Return the files' rows, or none if one cannot be read. Nothing is then known to be the same case."""
    try:
        return [row for file, digest in files.items() for row in _rows(file, digest)]
    except (UserError, BadImage):
        return []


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
