"""Dividing a table's cell into the facts that a patient knows."""

import ast
from typing import Any

import regex

from data_builders.columns import is_missing
from data_builders.reader import as_text
from envs.consultation.case import Fact

_ABBREVIATIONS = "Dr|Mr|Mrs|Ms|Prof|St|Vit|vit|Hep|Tab|Inj|vs|approx|incl"
# A full stop ends no fact after an abbreviation such as "Dr." or "e.g.", nor before a small letter, as in "E. coli".
_BREAK = regex.compile(
    rf"[\n;|；؛•]|(?<=[。！？؟।])|(?<=[.!?])(?<!\b(?:{_ABBREVIATIONS})\.)(?<!\.\w\.) +(?=[\p{{Lu}}\p{{Lo}}])"
)
_NUMBER = regex.compile(r"(?<![^\s;；。])\(?(\d{1,2})(?:[.)]\s+|、)")
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMPY_LIST = regex.compile(rf"\[(?:\s*({_QUOTED}))*+\s*\]")


def split_facts(cell: Any) -> list[Fact]:
    """Read a list, a list written as text, a mapping, or text with a fact to each number, line or sentence."""
    if isinstance(cell, str) and cell.lstrip().startswith(("['", '["', "[]", "[{")):
        cell = _written_list(cell.strip())
    if isinstance(cell, dict):
        told = {key: as_text(value) for key, value in cell.items()}
        return [Fact(cue=f"{key}:", text=text) for key, text in told.items() if text]
    items = cell if isinstance(cell, list) else _numbered(as_text(cell)) or _BREAK.split(as_text(cell))
    return [
        Fact.model_validate(item) if isinstance(item, dict) else Fact(text=as_text(item))
        for item in items
        if as_text(item) and not is_missing(item)
    ]


def _written_list(text: str) -> Any:
    try:
        if listed := _NUMPY_LIST.fullmatch(text):  # NumPy writes no commas, and Python would join the items.
            return list(map(ast.literal_eval, listed.captures(1)))
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
        raise TypeError("facts opens a list that is not well formed") from error


def _numbered(text: str) -> list[str]:
    """Return the items of a text that opens with "1." and counts up. Any other text has none."""
    marks: list[regex.Match[str]] = []
    for mark in _NUMBER.finditer(text):
        if int(mark[1]) == len(marks) + 1:
            marks.append(mark)
    if not marks or marks[0].start():
        return []
    ends = [*(mark.start() for mark in marks[1:]), len(text)]
    return [" ".join(text[mark.end() : end].split()).rstrip(";；,") for mark, end in zip(marks, ends, strict=True)]
