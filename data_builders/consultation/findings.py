"""Read the examinations and tests of a case's record."""

from collections.abc import Iterator
from typing import Any

from data_builders.cells import as_collection
from data_builders.columns import is_missing
from data_builders.reader import as_text
from envs.consultation.case import Finding


def leaves(value: Any, trail: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each text in nested mappings and lists, after the keys that lead to it."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, (*trail, key.replace("_", " ")))
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, trail)
    elif text := as_text(value):
        yield trail, text


def findings_in(cell: Any) -> tuple[Finding, ...]:
    """Read a table's cell: a mapping from tests to results, or "test: result" on each line or between `|`."""
    found = []
    for headings, text in leaves(as_collection(cell, "tests")):
        if not headings:
            name, colon, text = text.partition(":")
            if not colon:
                raise ValueError('write each of its tests as "test: result"')
            headings = (name,)
        if text.strip().casefold() == "none" or not is_missing(text):
            found.append(Finding(headings=headings, result=text))
    return tuple(found)
