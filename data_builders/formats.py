"""Decoding a file of any supported format into numbered records or lines of cells."""

import codecs
import csv
import gzip
import io
import json
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from envs.core.errors import UserError

Numbered = Iterator[tuple[str, Any]]
"""Each item with its place in the file, such as "line 7"."""

_SEPARATORS = ",\t;|"
_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a readable gzip file: {error}") from error
    try:
        return data.decode(next((name for bom, name in _BOMS.items() if data.startswith(bom)), "utf-8-sig"))
    except UnicodeDecodeError as error:
        # Windows' Western code page is safe to assume only where its odd bytes stand alone among ASCII text.
        if sum(byte > 127 for byte in data) < 0.1 * len(data) and not set(data) & set(b"\0\x81\x8d\x8f\x90\x9d"):
            text = data.decode("cp1252")
            if not any(not any(map(str.isascii, text[i : i + 4])) for i in range(len(text) - 3)):
                return text
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error


def parquet_records(path: Path) -> Numbered:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        batches = pq.ParquetFile(path, pre_buffer=False).iter_batches(batch_size=64)  # Rows may hold images.
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable parquet file: {error}") from error


def json_records(path: Path) -> Numbered:
    """A JSON array, or JSON values one after another, as in JSON Lines."""
    text, decoder = read_text(path), json.JSONDecoder()
    position, line = 0, 1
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
            raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from error
        except RecursionError as error:
            raise UserError(f"{path}, line {line}: the JSON is nested too deeply.") from error
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, position)


def delimited_lines(path: Path) -> Numbered:
    text = read_text(path)
    if "\0" in text:
        raise UserError(f"{path} is not a text file, or is UTF-16 without a byte order mark. Save it as UTF-8.")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separator = max(_SEPARATORS, key=lambda separator: _evenness(text, separator))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Look for a stray quotation mark.") from error


def _evenness(text: str, separator: str) -> tuple[int, int]:
    """How many of the first lines this separator cuts into the same number of cells, and that number."""
    lines = islice(csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True), 50)
    widths = Counter(len(cells) for cells in lines if len(cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def sheet_lines(path: Path) -> Numbered:
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError) as error:
        raise UserError(f"{path} is not a readable xlsx workbook: {error}") from error
    sheets = {sheet.title: rows for sheet in book.worksheets if any(map(any, rows := list(sheet.values)))}
    book.close()
    if len(sheets) > 1:
        raise UserError(f"{path} has several sheets with data ({', '.join(sheets)}). Save the one to read by itself.")
    for rows in sheets.values():
        for number, cells in enumerate(rows, 1):
            yield f"row {number}", ["" if cell is None else cell for cell in cells]
