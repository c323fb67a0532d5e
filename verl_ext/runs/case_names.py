"""Translate between the pseudonyms in runs' files and the ids in their data.

Cases are paired by their ids, since runs may have different keys, and those of earlier releases logged the ids.
"""

import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from data_builders.loader import ids_in
from data_builders.pseudonyms import PSEUDONYM, Pseudonyms, content_key, pseudonym
from envs.core.case import masked
from envs.core.errors import UserError
from verl_ext.runs.run_folder import data_file, read_run

_FIELDS = ("case", "patient")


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
        (task, _, after), (before, _, own) = name.partition("/"), name.rpartition("/")
        for prefix, known, suffix in (("", name, ""), (f"{task}/", after, ""), ("", before, f"/{own}")):
            if known in self._pseudonyms:
                return f"{prefix}{self._pseudonyms[known]}{suffix}"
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
        named = (data_file(folder, file) for folder in self._folders for file in read_run(folder).get("data", ()))
        for file in dict.fromkeys(named):
            with suppress(OSError, ValueError, UserError):
                found[file] = Pseudonyms(file).key, ids_in(file)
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
