"""A run's log of episodes, from which an interrupted evaluation resumes, and the pseudonyms of its cases."""

import json
import os
import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from data_builders.loader import ids_in
from data_builders.pseudonyms import PSEUDONYM, Pseudonyms, content_key, pseudonym
from envs.core import Outcome
from envs.core.case import masked
from envs.core.episode import Record
from envs.core.errors import UserError
from verl_ext.runs.run_folder import append_lines, data_file, discarded, read_config, read_run

Key = tuple[str | None, str, int]
"""What identifies an episode: its strategy (None for the policy), its case's id and its rollout's number."""
_FIELDS = ("case", "patient")


def read_episodes(file: Path) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
    """Yield each raw line with its parsed episode, which is None for a last line that a kill cut short."""
    with file.open("rb") as stream:
        for number, raw in enumerate(stream, 1):
            try:
                line = json.loads(raw) if raw.endswith(b"\n") else None
                if line is not None:
                    Outcome.from_json(line)
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{file}, line {number}, is no episode. Mend or remove that line.") from error
            yield raw, line


def played_episodes(file: Path) -> Iterator[dict[str, Any]]:
    """Yield the episodes of a log, if there is one, that a resumed evaluation need not play again."""
    if file.exists():
        yield from (line for _, line in read_episodes(file) if line and line["status"] != "failed")


class EpisodeStore:
    def __init__(self, file: Path, wanted: Collection[Key]) -> None:
        """Load the wanted episodes. Failed, repeated and unwanted ones move to the `.discarded` file."""
        self._file = file
        self.outcomes: dict[Key, Outcome] = {}
        if not file.exists():
            return
        kept, dropped, names = file.with_name(f".{file.name}.partial"), [], CaseNames([file.parent])
        with kept.open("wb") as stream:
            for raw, logged in read_episodes(file):
                line = logged and names.with_ids(logged)
                key = line and (line.get("strategy"), line["case"], line["rollout"])
                if line and key and key in wanted and key not in self.outcomes and line["status"] != "failed":
                    self.outcomes[key] = Outcome.from_json(line)
                    stream.write(raw)
                else:
                    dropped.append(raw.rstrip(b"\n") + b"\n")
        if dropped:
            with discarded(file).open("ab") as stream:
                stream.writelines(dropped)
        kept.replace(file)

    def add(self, strategy: str | None, record: Record) -> None:
        append_lines(self._file, [record.as_json() | ({"strategy": strategy} if strategy else {})])
        self.outcomes[strategy, record.case.id, record.rollout] = record.outcome

    def of(self, strategy: str | None) -> list[Outcome]:
        return [outcome for key, outcome in self.outcomes.items() if key[0] == strategy]


class CaseNames:
    """The translation between the pseudonyms in runs' files and the ids in their data.

    Cases are paired by their ids, since runs may have different keys, and those of earlier releases logged the ids.
    """

    def __init__(self, folders: Iterable[Path], logged: Iterable[str] = ()) -> None:
        """Take runs' folders, and names from their logs. Ids among those are known even if the data has changed."""
        self._folders, self._passing_key = list(folders), secrets.token_bytes(32)
        self._logged = {name for name in logged if not PSEUDONYM.search(name)}

    def real(self, name: str) -> str:
        """Return a logged name with the id in place of its pseudonym. One that no data file has stays as it is."""
        return PSEUDONYM.sub(lambda found: self._ids.get(found[0]) or self._former_ids.get(found[0], found[0]), name)

    def shown(self, name: str) -> str:
        """Return a name with its pseudonym in place of its id. Without its data, that holds for this command only."""
        if PSEUDONYM.search(name):
            return name
        # A mix puts its task before the id, and a case that is made from another puts its own name behind it.
        for form in ("()(.*)()", "([^/]*/)(.*)()", "()(.*)([/#][^/#]*)"):
            if (parts := re.fullmatch(form, name, re.DOTALL)) and parts[2] in self._pseudonyms:
                return f"{parts[1]}{self._pseudonyms[parts[2]]}{parts[3]}"
        return pseudonym(self._passing_key, name)

    def with_ids(self, line: Mapping[str, Any]) -> dict[str, Any]:
        return {**line, **{field: self.real(line[field]) for field in _FIELDS}}

    def with_pseudonyms(self, line: Mapping[str, Any]) -> dict[str, Any]:
        names = {line[field]: self.shown(line[field]) for field in _FIELDS}
        error = line.get("error") and masked(line["error"], names)
        return {**line, **{field: names[line[field]] for field in _FIELDS}, "error": error}

    @cached_property
    def _files(self) -> dict[Path, tuple[bytes | None, set[str]]]:
        """Return the key and the ids of each data file that can still be read."""
        found = {}
        for file in dict.fromkeys(file for folder in self._folders for file in _data_files(folder)):
            with suppress(OSError, ValueError, UserError):
                ids = ids_in(file)
                found[file] = Pseudonyms(file).key, ids
        return found

    @cached_property
    def _pseudonyms(self) -> dict[str, str]:
        return {name: pseudonym(key, name) for key, names in self._files.values() for name in names}

    @cached_property
    def _ids(self) -> dict[str, str]:
        return {pseudonym(key, name): name for key, names in self._files.values() for name in names | self._logged}

    @cached_property
    def _former_ids(self) -> dict[str, str]:
        """Return the ids by the pseudonyms that they had in a run that could not write a key beside them."""
        keys = ((content_key(file), names) for file, (_, names) in self._files.items())
        return {pseudonym(key, name): name for key, names in keys for name in names}


def _data_files(folder: Path) -> Iterator[Path]:
    """Yield a run's data files: where they were, or else where they are if they moved together with its folder."""
    began_in = read_config(folder).get("run_dir") or folder
    for file in read_run(folder).get("data", ()):
        usual = data_file(folder, file)
        yield usual if usual.exists() else Path(os.path.normpath(folder.resolve() / os.path.relpath(file, began_in)))
