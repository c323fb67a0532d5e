"""Divide a table's cell into the facts that a patient knows."""

from typing import Any

import regex

from data_builders.cells import deserialised
from data_builders.columns import is_missing
from data_builders.reader import as_text
from envs.consultation.case import Fact

_ABBREVIATIONS = "Dr|Mr|Mrs|Ms|Prof|St|Vit|vit|Hep|Tab|Inj|vs|approx|incl"
# A full stop ends no fact after an abbreviation such as "Dr." or "e.g.", nor before a small letter, as in "E. coli".
_BREAK = regex.compile(
    rf"[\n;|；؛•]|(?<=[。！？؟।])|(?<=[.!?])(?<!\b(?:{_ABBREVIATIONS})\.)(?<!\.\w\.) +(?=[\p{{Lu}}\p{{Lo}}])"
)
_NUMBER = regex.compile(r"(?<![^\s;；。:：])(?<!\b(?i:type|grade|stage|class) )\(?(\d{1,2})([.)、])(?!\d)\s*")


def split_facts(cell: Any) -> list[Fact]:
    """Read a list, a list written as text, a mapping, or text with a fact to each number, line or sentence."""
    cell = deserialised(cell, "facts")
    if isinstance(cell, dict):
        told = {key: as_text(value) for key, value in cell.items()}
        return [Fact(cue=f"{key}:", text=text) for key, text in told.items() if text and not is_missing(text)]
    items = cell if isinstance(cell, list) else _pieces(as_text(cell))
    return [
        Fact.model_validate(item) if isinstance(item, dict) else Fact(text=as_text(item))
        for item in items
        if as_text(item) and not is_missing(item)
    ]


def _pieces(text: str) -> list[str]:
    """Split text into facts at line breaks and sentence ends, or a single line at numbers that count up from 1."""
    lines = text.split("\n")
    if len(lines) == 1 and (items := _numbered(text)):
        return items
    bare = (line[mark.end() :] if (mark := _NUMBER.match(line)) else line for line in map(str.strip, lines))
    return [piece for line in bare for piece in _BREAK.split(line)]


def _numbered(line: str) -> list[str]:
    marks: list[regex.Match[str]] = []
    for mark in _NUMBER.finditer(line):
        if int(mark[1]) == len(marks) + 1 and mark[2] == (marks or [mark])[0][2]:
            marks.append(mark)
    heading = line[: marks[0].start()].strip() if marks else ""
    if len(marks) < 2 or (heading and not heading.endswith((":", "："))):
        return []
    ends = [*(mark.start() for mark in marks[1:]), len(line)]
    return [line[mark.end() : end].strip().rstrip(";；,") for mark, end in zip(marks, ends, strict=True)]
