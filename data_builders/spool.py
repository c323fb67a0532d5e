"""A list on disk, for builds that are larger than memory."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Generic, TypeVar

from envs.core.errors import UserError

Item = TypeVar("Item")

_BATCH = 500


class Spool(Generic[Item]):
    """An append-only list in an unnamed file, which no other user can read and no crash leaves behind."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._batches: list[tuple[int, int]] = []
        self._recent: list[Item] = []

    def __len__(self) -> int:
        return _BATCH * len(self._batches) + len(self._recent)

    def append(self, item: Item) -> None:
        self._recent.append(item)
        if len(self._recent) == _BATCH:
            try:
                if self._file is None:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                start = self._file.tell()
                self._batches.append((self._file.write(pickle.dumps(self._recent)), start))
                self._file.flush()
            except OSError as error:
                raise UserError(f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR.") from error
            self._recent = []

    def __iter__(self) -> Iterator[Item]:
        for size, start in self._batches:
            assert self._file is not None
            yield from pickle.loads(os.pread(self._file.fileno(), size, start))
        yield from self._recent
