"""The pseudonyms by which a run's files know a data file's cases and patients.

A pseudonym is a keyed hash, since a plain hash of a record number is reversed by trying all numbers.
"""

import hashlib
import hmac
import json
import os
import re
import secrets
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path

import pyarrow.parquet as pq

KEY_FILE = "pseudonyms.key"
PSEUDONYM = re.compile(r"anon-[0-9a-f]{16}")
_PUBLIC_ID = re.compile(r"(ms|uw)-(train|val|test)-\d{1,4}")
"""MEDEC's ids name nobody, and its makers' scorer needs them in the run file."""


def pseudonym(key: bytes | None, name: str) -> str:
    """Return the pseudonym of an id. Synthetic data has no key, and keeps its ids."""
    if key is None or _PUBLIC_ID.fullmatch(name):
        return name
    return f"anon-{hmac.digest(key, name.encode(errors='backslashreplace'), 'sha256')[:8].hex()}"


class Pseudonyms:
    """The function from an id in a data file to its pseudonym."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def __call__(self, name: str) -> str:
        return pseudonym(self.key, name)

    @cached_property
    def key(self) -> bytes | None:
        """Return the key beside the file, which is made if there is none, or else one derived from the file."""
        if _is_synthetic(self._file):
            return None
        with suppress(OSError):
            ensure_key(self._file)
        with suppress(OSError):
            if key := self._file.with_name(KEY_FILE).read_bytes().strip():
                return key
        return content_key(self._file)


def ensure_key(data_file: Path) -> None:
    """Write a random key beside a data file, unless there is one. The file's group may read it, and others may not."""
    key, mode = data_file.with_name(KEY_FILE), data_file.stat().st_mode & 0o660
    with suppress(FileExistsError), open(key, "x", opener=partial(os.open, mode=mode)) as stream:
        print(secrets.token_hex(32), file=stream, flush=True)
        with suppress(PermissionError):  # Some file systems have no permissions.
            key.chmod(mode)  # Whatever the umask.


def content_key(file: Path) -> bytes:
    """Return a key that only those who have the file can work out. It is not the SHA-256 that a run records."""
    return _digest(file, file.stat().st_mtime_ns)


@lru_cache
def _digest(file: Path, version: int) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "blake2b").digest()


def _is_synthetic(file: Path) -> bool:
    """Return whether the manifest beside a file describes it as a sample."""
    try:
        manifest = json.loads(file.with_name("manifest.json").read_text())
        return manifest["synthetic"] is True and bool(manifest["rows"][file.name] == pq.read_metadata(file).num_rows)
    except (OSError, ValueError, KeyError, TypeError):
        return False
