"""The one reader of users' files. Every builder takes its rows from here."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from data_builders import formats, limits
from envs.core.errors import UserError, complaints, suggestion

_RECORDS = {".parquet": formats.parquet_records} | dict.fromkeys((".json", ".jsonl", ".ndjson"), formats.json_records)
_TABLES = {".xlsx": formats.sheet_lines} | dict.fromkeys((".csv", ".tsv", ".txt"), formats.delimited_lines)
SUFFIXES = (*_RECORDS, *_TABLES)
_LINES_BEFORE_HEADER = 20
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@lru_cache(maxsize=1024, typed=True)
def column_key(name: Hashable) -> str:
    """Case, spaces and punctuation do not tell columns apart."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def as_text(value: object) -> str:
    """A cell as text. Spreadsheets write the id 7 as 7.0."""
    if isinstance(value, float) and value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).replace("\r\n", "\n").replace("\r", "\n").strip()


def as_label(text: str) -> str:
    """A label or a whole number, without what a spreadsheet or a keyboard added to it."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFKC", text))


def as_number(text: str, most: float = math.inf) -> float:
    """With a decimal point or comma. A comma could also mark thousands, unless that gave more than `most`."""
    if _THOUSANDS_OR_DECIMALS.fullmatch(text) and int(text.replace(",", "")) <= most:
        raise ValueError(f"the comma in {text} may mark decimals or thousands. Write the number without it")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


@dataclass(frozen=True)
class Row:
    place: str
    """The file and the line, for messages."""
    cells: Mapping[str, Any]

    def get(self, column: str) -> Any:
        return self.cells.get(column_key(column))

    def text(self, column: str) -> str:
        if isinstance(self.get(column), list | dict):
            raise UserError(f"{self.place}: {column} must be text, not a list or an object.")
        return as_text(self.get(column))

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Blame this row for whatever shows that it lacks the expected shape."""
        try:
            yield
        except ValidationError as error:
            raise UserError(f"{self.place}: {'; '.join(complaints(error))}.") from error
        except ValueError as error:
            raise UserError(f"{self.place}: {error}.") from error
        except KeyError as error:
            raise UserError(f"{self.place}: the field {error} is missing.") from error
        except (TypeError, AttributeError, IndexError) as error:
            raise UserError(f"{self.place}: a field does not have this source's layout ({error}).") from error


@dataclass(frozen=True)
class Condition:
    column: str
    values: frozenset[str]
    negated: bool

    @classmethod
    def parse(cls, text: str) -> "Condition":
        match = re.fullmatch(r"([^=]+?)(!?)=(.*)", text, re.DOTALL)
        if match is None:
            raise UserError(f"--where {text}: write COLUMN=VALUE or COLUMN!=VALUE, with | between several values.")
        return cls(match[1], frozenset(value.strip().casefold() for value in match[3].split("|")), bool(match[2]))

    def holds(self, row: Row) -> bool:
        return (as_text(row.get(self.column)).casefold() in self.values) != self.negated


@dataclass(frozen=True)
class Reader:
    columns: Mapping[str, str] = field(default_factory=dict)
    """From a builder's name for a column to the file's."""
    where: Sequence[Condition] = ()

    @classmethod
    def from_flags(cls, columns: Sequence[str], where: Sequence[str]) -> "Reader":
        for pair in columns:
            if not re.fullmatch(r"[^=]+=.+", pair):
                raise UserError(f"--column {pair}: write NAME=COLUMN_IN_YOUR_FILE.")
        return cls(dict(pair.split("=", 1) for pair in columns), [Condition.parse(text) for text in where])

    def rows(
        self, path: Path, required: Sequence[str], optional: Sequence[str] = (), records: formats.Numbered | None = None
    ) -> Iterator[Row]:
        """The rows that pass the filter, under the builder's column names. `records` are a nested file's."""
        known = [*required, *optional]
        for name in self.columns:
            if column_key(name) not in map(column_key, known):
                raise UserError(f"--column {name}: this source reads only {', '.join(known)}.{suggestion(name, known)}")
        renamed = {column_key(ours): column_key(theirs) for ours, theirs in self.columns.items()}
        needed = [name for name in required if column_key(name) not in renamed] + list(self.columns.values())
        seen: dict[str, str] = {}
        kept = 0
        for place, record in records or _records(path, needed, known):
            _require_within_limits(record, f"{path}, {place}")
            cells = {column_key(name): value for name, value in record.items()}
            seen |= {column_key(name): str(name) for name in record}
            row = Row(f"{path}, {place}", cells | {ours: cells.get(theirs) for ours, theirs in renamed.items()})
            if all(condition.holds(row) for condition in self.where):
                kept += 1
                yield row
        for name in (condition.column for condition in self.where):
            if seen and column_key(name) not in seen | renamed:
                raise UserError(f"--where: {path} has no column {name}.{suggestion(name, seen.values())}")
        if not kept:
            raise UserError(f"No row of {path} passes --where." if seen else f"{path} has no rows.")


def _require_within_limits(record: Mapping[Any, Any], place: str) -> None:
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


def _require(needed: Sequence[str], columns: Sequence[Any], place: str) -> None:
    if len(columns) > limits.COLUMNS:
        raise UserError(f"{place}: there are over {limits.COLUMNS:,} columns, the limit.")
    keys = [key for key in map(column_key, columns) if key]
    if missing := [name for name in needed if column_key(name) not in keys]:
        found = ", ".join(str(name)[:40] for name in columns[:30] if name != "")
        raise UserError(
            f"{place}: no column {', '.join(missing)}. Found: {found}. Map one with --column NAME=COLUMN_IN_YOUR_FILE."
        )
    if len(set(keys)) < len(keys):
        counts = Counter(keys)
        twice = next(name for name in columns if counts[column_key(name)] > 1)
        raise UserError(f"{place}: two columns are called {twice}. Rename one.")


def _records(path: Path, needed: Sequence[str], known: Sequence[str]) -> formats.Numbered:
    suffix = ".csv" if path.name.lower().endswith(".csv.gz") else path.suffix.lower()
    if not path.is_file():
        raise UserError(f"{path} is a folder, and a file is needed." if path.is_dir() else f"There is no file {path}.")
    if suffix in _TABLES:
        yield from _under_header(path, _TABLES[suffix](path), needed, known)
    elif suffix in _RECORDS:
        for place, record in _RECORDS[suffix](path):
            if not isinstance(record, dict):
                raise UserError(f"{path}, {place}: expected an object with named fields.")
            _require(needed, list(record), f"{path}, {place}")
            yield place, record
    else:
        raise UserError(f"{path}: the name must end in one of {', '.join(SUFFIXES)}.")


def _under_header(path: Path, lines: formats.Numbered, needed: Sequence[str], known: Sequence[str]) -> formats.Numbered:
    """The header is the line with most of the needed columns, and then of the known. Titles may stand above it."""
    filled = ((place, cells) for place, cells in lines if any(map(as_text, cells)))
    top = list(islice(filled, _LINES_BEFORE_HEADER))
    if not top:
        return
    wanted = [set(map(column_key, names)) for names in (needed, known)]
    start = max(range(len(top)), key=lambda i: [len(each & set(map(column_key, top[i][1]))) for each in wanted])
    header_place, header = top[start]
    _require(needed, header, f"{path}, {header_place}")
    for place, cells in chain(top[start + 1 :], filled):
        if any(map(as_text, cells[len(header) :])):
            raise UserError(f"{path}, {place}: more cells than the header has. Put text with separators in quotes.")
        if cells != header:
            padded = chain(cells, [""] * len(header))
            yield place, {name: cell for name, cell in zip(header, padded, strict=False) if column_key(name)}
