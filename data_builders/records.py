"""Read a file of any format as records with named fields: find a table's header, and check its columns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from data_builders import formats, limits
from data_builders.columns import column_key
from envs.core.errors import UserError

_RECORDS = {".parquet": formats.parquet_records} | dict.fromkeys((".json", ".jsonl", ".ndjson"), formats.json_records)
_TABLES = {".xlsx": formats.sheet_lines} | dict.fromkeys((".csv", ".tsv", ".txt"), formats.delimited_lines)
SUFFIXES = (*_RECORDS, *_TABLES)
_LINES_BEFORE_HEADER = 20

_Needed = Mapping[tuple[str, ...], str]
"""This maps the keys that a required column may have to that column's name."""


def _has_text(cells: Sequence[Any]) -> bool:
    return any(str(cell).strip() for cell in cells)


def require_within_limits(record: Mapping[Any, Any], place: str) -> None:
    level, depth = list(record.values()), 0
    while level:
        if (depth := depth + 1) > limits.NESTING:
            raise UserError(f"{place}: it is nested too deeply. The limit is {limits.NESTING} levels.")
        inner: list[Any] = []
        for value in level:
            if type(value) is str:
                if len(value) > limits.CELL_CHARACTERS:
                    raise UserError(f"{place}: a text has over {limits.CELL_CHARACTERS:,} characters, the limit.")
            elif isinstance(value, dict | list):
                inner += value.values() if isinstance(value, dict) else value
        level = inner


def _require(needed: _Needed, columns: Sequence[Any], place: str) -> None:
    if len(columns) > limits.COLUMNS:
        raise UserError(f"{place}: there are over {limits.COLUMNS:,} columns, the limit.")
    keys = [key for key in map(column_key, columns) if key]
    if missing := [name for usual, name in needed.items() if set(usual).isdisjoint(keys)]:
        found = ", ".join(str(name)[:40] for name in columns[:30] if name != "")
        raise UserError(
            f"{place}: no column {', '.join(missing)}. Found: {found}. Map one with --column NAME=COLUMN_IN_YOUR_FILE."
        )
    if len(set(keys)) < len(keys):
        counts = Counter(keys)
        twice = next(name for name in columns if counts[column_key(name)] > 1)
        raise UserError(f"{place}: two columns are called {twice}. Rename one.")


def records_of(path: Path, needed: _Needed, known: set[str], encoding: str | None) -> formats.Numbered:
    suffix = ".csv" if path.name.lower().endswith(".csv.gz") else path.suffix.lower()
    if not path.is_file():
        raise UserError(f"{path} is a folder, and a file is needed." if path.is_dir() else f"There is no file {path}.")
    if suffix in _TABLES:
        yield from _under_header(path, _TABLES[suffix](path, encoding), needed, known)
    elif suffix in _RECORDS:
        for place, record in _RECORDS[suffix](path, encoding):
            if not isinstance(record, dict):
                raise UserError(f"{path}, {place}: expected an object with named fields.")
            _require(needed, list(record), f"{path}, {place}")
            yield place, record
    else:
        raise UserError(f"{path}: the name must end in one of {', '.join(SUFFIXES)}.")


def _under_header(path: Path, lines: formats.Numbered, needed: _Needed, known: set[str]) -> formats.Numbered:
    """Yield the records below the header, the line with most needed and then known columns. Titles may precede it."""
    filled = ((place, cells) for place, cells in lines if _has_text(cells))
    top = list(islice(filled, _LINES_BEFORE_HEADER))
    if not top:
        return
    wanted = [{key for usual in needed for key in usual}, known]
    start = max(range(len(top)), key=lambda i: [len(each & set(map(column_key, top[i][1]))) for each in wanted])
    header_place, header = top[start]
    _require(needed, header, f"{path}, {header_place}")
    for place, cells in chain(top[start + 1 :], filled):
        if _has_text(cells[len(header) :]):
            raise UserError(f"{path}, {place}: more cells than the header has. Put text with separators in quotes.")
        if cells != header:
            padded = chain(cells, [""] * len(header))
            yield place, {name: cell for name, cell in zip(header, padded, strict=False) if column_key(name)}
