"""Translate between the pseudonyms in runs' files and the ids in their data.

Cases are paired by their ids, since runs may have different keys, and those of earlier releases logged the ids.
"""

import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from data_builders.loader import ids_in
from data_builders.pseudonyms import PSEUDONYM, Pseudonyms, content_key, pseudonym
from envs.core.case import masked
from envs.core.errors import UserError
from verl_ext.runs.run_folder import data_file, read_config, read_run

_FIELDS = ("case", "patient")


def _data_files(folder: Path) -> Iterator[Path]:
    """Yield a run's data files: where they were, or else where they are if they moved together with its folder."""
    began_in = read_config(folder).get("run_dir") or folder
    for file in read_run(folder).get("data", ()):
        usual = data_file(folder, file)
        yield usual if usual.exists() else Path(os.path.normpath(folder.resolve() / os.path.relpath(file, began_in)))


class CaseNames:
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
