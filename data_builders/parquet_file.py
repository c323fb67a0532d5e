"""Write rows to a parquet file in batches."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from envs.core.imaging import Picture

_IMAGES = pa.field("images", pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()})))
_BATCH = 2000
_ROW_GROUP_BYTES = 4 * 2**20


class ParquetFile:
    """This writer keeps batches on disk until all are there: a field that is null in one gets its type from another."""

    def __init__(self, path: Path) -> None:
        self.path, self.rows = path, 0
        self._batch: list[dict[str, Any]] = []
        self._parts: list[Path] = []
        self._schemas: list[pa.Schema] = []
        self._pictures: list[list[Picture]] = []

    def add(self, row: dict[str, Any]) -> None:
        self._pictures.append(row.get("images", ()))
        self._batch.append({name: value for name, value in row.items() if name != "images"})
        self.rows += 1
        if len(self._batch) == _BATCH:
            self._flush_batch()

    def _flush_batch(self) -> None:
        if self._batch:
            table, part = pa.Table.from_pylist(self._batch), self.path.with_suffix(f".{len(self._parts)}")
            pq.write_table(table, part)
            self._parts.append(part)
            self._schemas += [table.schema] * (table.schema not in self._schemas)
            self._batch = []

    def finish(self) -> None:
        self._flush_batch()
        schema, done = pa.unify_schemas(self._schemas, promote_options="permissive"), 0
        has_images = any(self._pictures)
        options = {"write_statistics": False, "use_dictionary": False} if has_images else {}
        with pq.ParquetWriter(self.path, schema.append(_IMAGES) if has_images else schema, **options) as writer:
            for part in self._parts:
                table = pq.ParquetFile(part).read().cast(schema)
                if has_images:
                    _write_with_images(writer, table, self._pictures[done : done + len(table)])
                else:
                    writer.write_table(table)
                done += len(table)
                part.unlink()


def _write_with_images(writer: pq.ParquetWriter, table: pa.Table, pictures: list[list[Picture]]) -> None:
    """Write a table with its images in small row groups, because a run reads a whole row group for one image."""
    cells: list[list[dict[str, Any]]] = []
    size = 0
    for done, own in enumerate(pictures, 1):
        cells.append([{"bytes": picture.read(), "path": None} for picture in own])
        size += sum(len(image["bytes"]) for image in cells[-1])
        if size >= _ROW_GROUP_BYTES or done == len(pictures):
            group = table.slice(done - len(cells), len(cells))
            writer.write_table(group.append_column(_IMAGES, pa.array(cells, _IMAGES.type)))
            cells, size = [], 0
