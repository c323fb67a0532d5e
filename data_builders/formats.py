"""Decode a file of any supported format into numbered records or lines of cells."""

import csv
import json
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from data_builders import limits
from data_builders.decoding import TextFile, read_text, refuse_larger
from envs.core.errors import UserError

Numbered = Iterator[tuple[str, Any]]
"""Such an iterator yields each item after its place in the file, such as "line 7"."""

_SEPARATORS = ",\t;|"
_SNIFFED_LINES = 5000
_SHEET_ROWS = 2**20


def parquet_records(path: Path, encoding: str | None = None) -> Numbered:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        batches = pq.ParquetFile(path, pre_buffer=False).iter_batches(batch_size=64)  # Rows may hold images.
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable parquet file: {error}") from error


def json_records(path: Path, encoding: str | None = None) -> Numbered:
    """Yield the items of a JSON array, or JSON values that follow one another. JSON Lines are streamed."""
    lines = TextFile(path, encoding).lines() if path.suffix.lower() != ".json" else iter([read_text(path, encoding)])
    for number, line in enumerate(lines, 1):
        if line.rstrip().endswith(("{", "[", ",")):  # Its values span lines from here on.
            refuse_larger(path, path.stat().st_size, limits.DOCUMENT_BYTES)
            line += "".join(lines)
        yield from _json_values(path, line.rstrip(), number)


def _json_values(path: Path, text: str, first_line: int) -> Numbered:
    decoder, position, line = json.JSONDecoder(), 0, first_line
    while True:
        start = position
        while start < len(text) and text[start].isspace():
            start += 1
        if start == len(text):
            return
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON: {error.msg}.") from error
        except ValueError as error:
            raise UserError(f"{path}, line {line}: a number has too many digits.") from error
        except RecursionError as error:
            raise UserError(f"{path}, line {line}: the JSON is nested too deeply.") from error
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, position)


def delimited_lines(path: Path, encoding: str | None = None) -> Numbered:
    file = TextFile(path, encoding)
    csv.field_size_limit(limits.LINE_CHARACTERS)
    separator = max(_SEPARATORS, key=lambda separator: _separator_score(file, separator))
    reader = csv.reader(file.lines(), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Look for a stray quotation mark.") from error


def _separator_score(file: TextFile, separator: str) -> tuple[int, int]:
    """Return how many of the first lines this separator cuts into the same number of cells, and that number."""
    lines = csv.reader(islice(file.lines(), _SNIFFED_LINES), delimiter=separator, skipinitialspace=True)
    try:
        widths = Counter(len(cells) for cells in islice(lines, 50) if len(cells) > 1)
    except csv.Error:
        return 0, 0
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def sheet_lines(path: Path, encoding: str | None = None) -> Numbered:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            refuse_larger(path, sum(member.file_size for member in archive.infolist()), limits.DOCUMENT_BYTES)
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs state them wrongly.
            sheets = [sheet for sheet in book.worksheets if any(map(any, islice(sheet.values, _SHEET_ROWS)))]
            if len(sheets) > 1:
                names = ", ".join(sheet.title for sheet in sheets)
                raise UserError(f"{path} has several sheets with data ({names}). Save the one to read by itself.")
            for sheet in sheets:
                rows = (list(map(_as_shown, cells)) for cells in islice(sheet.iter_rows(), _SHEET_ROWS))
                yield from _with_merged_cells(sheet, rows)
    except UserError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise their own kinds.
        raise UserError(f"{path} is not a readable xlsx workbook: {error}") from error


def _with_merged_cells(sheet: Any, rows: Iterator[list[Any]]) -> Numbered:
    """Give a cell that is merged downwards its value in each of its rows. A workbook keeps it in the first alone."""
    from openpyxl.utils import range_boundaries

    last_rows: dict[int, dict[int, int]] = defaultdict(dict)
    with sheet._get_source() as xml:  # A sheet that is read row by row does not list them.
        for _, element in ElementTree.iterparse(xml):
            if element.tag.endswith("}mergeCell"):
                column, first, _, last = range_boundaries(element.attrib["ref"])
                last_rows[first][column - 1] = last
            element.clear()
    merged: dict[int, tuple[int, Any]] = {}
    for number, cells in enumerate(rows, 1):
        merged = {column: each for column, each in merged.items() if each[0] >= number}
        if any(cell != "" for cell in cells):
            cells += [""] * (max([*merged, *last_rows.get(number, ())], default=0) + 1 - len(cells))
            merged |= {column: (last, cells[column]) for column, last in last_rows.get(number, {}).items()}
            for column, (_, value) in merged.items():
                cells[column] = value
        yield f"row {number}", cells


def _as_shown(cell: Any) -> Any:
    """Return a cell's value as it is displayed. A spreadsheet keeps the id 007 as 7, with the format 000."""
    if type(cell.value) is int and set(cell.number_format) == {"0"} and len(cell.number_format) > 1:
        return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else cell.value
