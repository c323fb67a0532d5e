"""The images of a built file, MedRL's or not. Each is read when it is shown, so the file need not fit in memory."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from cachetools import LRUCache, cached

from data_builders.images.decoding import BadImage, as_png_or_jpeg, find_image
from envs.core import Case
from envs.core.imaging import Picture

_CACHE_BYTES = 256 * 2**20


@dataclass(frozen=True, slots=True)
class _InParquet(Picture):
    file: Path
    version: int
    """The file's modification time, so that the cache never serves an older file's images."""
    row: int
    place: int

    def read(self) -> bytes:
        cell = _cell(self.file, self.version, self.row)[self.place].as_py()
        return as_png_or_jpeg(cell["bytes"] if isinstance(cell, dict) else cell)


@dataclass(frozen=True, slots=True)
class _InFile(Picture):
    path: Path

    def read(self) -> bytes:
        try:
            return as_png_or_jpeg(self.path.read_bytes())
        except OSError as error:
            raise BadImage(f"cannot be read: {error.strerror}") from None  # Its name could reach a run's logs.


def path_of(picture: Picture) -> str:
    """Return a picture's own file in brackets, for a message, or an empty text if it is embedded."""
    return f" ({picture.path})" if isinstance(picture, _InFile) else ""


def named_image(ability: Any, info: Any) -> list[str]:
    """Return the `images` cell of a row that has none: RadVLM's rows name their file in `extra_info.image_path`."""
    is_radvlms = isinstance(ability, str) and ability.endswith("_grounding") and isinstance(info, Mapping)
    return [info["image_path"]] if is_radvlms and info.get("image_path") else []


def pictures(file: Path, row: int, cell: Any) -> list[Picture]:
    """Return the pictures in an `images` cell: bytes, paths, or objects with one of them. Rows count from 0."""
    found: list[Picture] = []
    for place, item in enumerate(cell if isinstance(cell, list) else ()):
        if isinstance(item, Mapping):
            item = item.get("bytes") or item.get("path") or item.get("image")
        if isinstance(item, bytes):
            found.append(_InParquet(file, file.stat().st_mtime_ns, row, place))
        elif isinstance(item, str):
            found.append(_InFile(find_image(item.removeprefix("file://"), [file.parent])))
    return found


def ids_with_images(file: Path) -> dict[tuple[str, str], list[tuple[str, int]]]:
    """Map each (case id, patient) to the ability and number of its rows that have images. No image is read."""
    found: dict[tuple[str, str], list[tuple[str, int]]] = {}
    if file.suffix == ".parquet":
        opened = pq.ParquetFile(file)
        has_images = "images" in opened.schema_arrow.names
        batches = opened.iter_batches(columns=["ability", "extra_info"])
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            if has_images or named_image(row["ability"], row["extra_info"]):
                case = Case.from_row(row)
                found.setdefault((case.id, case.patient), []).append((row["ability"], number))
    return found


def pictures_in_row(file: Path, row: int) -> list[Picture]:
    version = file.stat().st_mtime_ns
    opened, _ = _opened(file, version)
    cell = _cell(file, version, row).as_py() if "images" in opened.schema_arrow.names else None
    if not cell:
        [cells] = opened.read(["ability", "extra_info"]).slice(row, 1).to_pylist()
        cell = named_image(cells["ability"], cells["extra_info"])
    return pictures(file, row, cell)


def _cell(file: Path, version: int, row: int) -> Any:
    _, starts = _opened(file, version)
    group = bisect_right(starts, row) - 1
    return _row_group(file, version, group)[row - starts[group]]


@lru_cache(maxsize=32)
def _opened(file: Path, version: int) -> tuple[pq.ParquetFile, list[int]]:
    """Return the open file and each row group's first row. It stays open, so a rebuild cannot change a run."""
    if file.stat().st_mtime_ns != version:
        raise BadImage(f"is gone: {file} has changed since the run began")
    opened = pq.ParquetFile(file)
    sizes = (opened.metadata.row_group(group).num_rows for group in range(opened.num_row_groups))
    return opened, list(accumulate(sizes, initial=0))


@cached(LRUCache(_CACHE_BYTES, getsizeof=lambda column: min(column.nbytes, _CACHE_BYTES // 2)))
def _row_group(file: Path, version: int, group: int) -> Any:
    """Return a row group's images. One larger than the cache is cached too, or every image would read it again."""
    return _opened(file, version)[0].read_row_group(group, ["images"]).column(0)
