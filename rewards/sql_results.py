"""Decide whether two queries gave the same result, by EHRSQL's rules or by those for any other database."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

_EHRSQL_PLACES, _EHRSQL_ROWS = 3, 100
_DIGITS = 10
"""Sums in another order differ in their last digits."""
_Rows = Sequence[Sequence[Any]]


def ehrsql_rows(rows: _Rows) -> list[list[str]]:
    """Return a result as EHRSQL's scorer compares it: rounded, as text, sorted, and only the first 100 rows."""
    return sorted([_ehrsql_cell(cell) for cell in row] for row in rows)[:_EHRSQL_ROWS]


def _ehrsql_cell(cell: Any) -> str:
    return str(round(cell, _EHRSQL_PLACES) if isinstance(cell, float) else cell)


def plain_rows(rows: _Rows) -> list[list[str]]:
    """Return a result with its columns in an order that their contents decide. 2, 2.0 and '2' become one text."""
    columns = [list(map(_plain_cell, column)) for column in zip(*rows, strict=True)]
    # Two columns may hold the same values, and are then told apart by the rows in which they hold each.
    beside = [repr(sorted(row)) for row in zip(*columns, strict=True)]
    columns.sort(key=lambda column: sorted(zip(column, beside, strict=True)))
    return [list(row) for row in zip(*columns, strict=True)]


def _plain_cell(cell: Any) -> str:
    if isinstance(cell, float):
        rounded = cell if cell.is_integer() else float(f"{cell:.{_DIGITS}g}")
        cell = int(rounded) if rounded.is_integer() else rounded
    return repr(cell if cell is None or isinstance(cell, bytes) else str(cell))


def row_hashes(rows: Sequence[Sequence[str]]) -> list[int]:
    return [int.from_bytes(hashlib.blake2b(repr(row).encode(), digest_size=7).digest()) for row in rows]


def same_rows(given: Sequence[int], gold: Sequence[int], orders: Sequence[Sequence[int]] = ()) -> bool:
    """Return whether two results, as `row_hashes`, have the same rows, each as often.

    With `orders` their order counts too, but for ties. They are the gold's rows with ties broken in opposite ways.
    """
    if len(given) != len(gold) or Counter(given) != Counter(gold):
        return False
    # Where the sums of hashes are equal, results have had the same rows so far. For all orders, that is a tie's end.
    sums = zip(*map(accumulate, (given, gold, *orders)), strict=True) if orders else ()
    return all(mine == right[0] for mine, *right in sums if len(set(right)) == 1)
