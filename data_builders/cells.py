"""Read a list or a mapping from a table's cell, where it may be written as text."""

import ast
import json
from contextlib import suppress
from typing import Any

import regex

from data_builders.reader import as_text

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMPY_LIST = regex.compile(rf"\[(?:\s*(?:np\.str_\()?({_QUOTED})\)?,?)*+\s*\]")
_SERIALISED = regex.compile(r"""\s*(?:\[\s*(?:['"\]{]|np\.str_)|\{\s*['"])""")
_LIST_OF_NUMBERS = regex.compile(r"\[[-\d., ]+\]")


def deserialised(cell: Any, column: str) -> Any:
    """Return the list or mapping that JSON, Python or NumPy wrote into a cell. Any other cell is returned as it is."""
    if not (isinstance(cell, str) and _SERIALISED.match(cell)):
        return cell
    text = cell.strip()
    try:
        if listed := _NUMPY_LIST.fullmatch(text):  # NumPy writes no commas, and Python would join the items.
            return list(map(ast.literal_eval, listed.captures(1)))
        with suppress(json.JSONDecodeError):
            return json.loads(text)
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
        raise TypeError(f"{column} opens a list that is not well formed") from error


def as_collection(cell: Any, column: str) -> list[Any] | dict[Any, Any]:
    """Return a cell's list or mapping. Plain text has an item on each line, or between `|`."""
    if isinstance(cell := deserialised(cell, column), list | dict):
        return cell
    if _LIST_OF_NUMBERS.fullmatch(text := as_text(cell)):
        return [item.strip() for item in text[1:-1].split(",")]
    if "\n" in text:
        return [line.strip() for line in text.split("\n") if line.strip()]
    return [item.strip() for item in text.split("|")] if text else []


def image_names(cell: Any) -> list[str]:
    """Return a cell's image paths. It holds one path, a list of them, or several separated by `;`."""
    if isinstance(cell, str):
        cell = json.loads(cell) if cell.startswith("[") else cell.split(";")
    items = cell if isinstance(cell, list) else [cell]
    names = (as_text((item.get("image_path") or item["path"]) if isinstance(item, dict) else item) for item in items)
    return [name for name in names if name]
