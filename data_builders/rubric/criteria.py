"""Read a row's criteria and their points. Points that cannot be read are refused, so no penalty becomes a reward."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from data_builders.cells import as_collection
from data_builders.columns import column_key
from data_builders.reader import Row, as_number, as_text
from envs.rubric.case import Criterion

_POINTS = ("points", "weight", "score")
_KINDS, _PENALTIES = ("type", "kind", "polarity", "sign", "direction"), ("negative", "penalty", "pitfall", "-")
_SIGN = "[+\\-\u2010-\u2015\u2212\ufe63\uff0b\uff0d]"
_NUMBER, _UNIT = r"(?:\d+(?:[.,]\d+)?|\.\d+)", r"(?:points?|pts?)\b\.?"
_OPEN, _CLOSE = r"[\[(\uff08\uff3b\u3010]", r"[\])\uff09\uff3d\u3011]"
_LIST_MARK = r"(?:[-*\u2013\u2022]\s+|\u2022|\d+[.)]\s+)"
_POINTS_FIRST = re.compile(
    rf"(?:{_LIST_MARK}?\**{_OPEN}\s*((?:{_SIGN}\s*)?{_NUMBER})\s*(?:{_UNIT})?\s*{_CLOSE}\**:?\s*"
    rf"|{_LIST_MARK}?({_SIGN}{_NUMBER})(?:\s*{_UNIT})?[:)]?\s+)(\S.*)",
    re.DOTALL | re.IGNORECASE,
)
_BEFORE_NEXT = re.compile(rf";\s*(?=\[{_SIGN}?{_NUMBER}\]\s*\w)")
_MORE_POINTS = re.compile(
    rf"\[{_SIGN} ?{_NUMBER}\]|[,.;]\s*{_OPEN}{_SIGN}?{_NUMBER}{_CLOSE} ?\w|[,.;] {_SIGN}\d+ [A-Z]"
    rf"|{_OPEN}{_SIGN}{_NUMBER}\s*(?:{_UNIT})?{_CLOSE}\W*$"
)
_LIKE_POINTS = re.compile(
    rf"^\W*(?:\d+[.)]\s+)?\W*(?:{_OPEN}[^\])]*\d|{_SIGN}\s*\d|\d[\d.,]*\s*(?:[:|=\t]|{_SIGN}\s|$))"  # At the start.
    rf"|(?:[:|=,;\t]\s*{_SIGN}?|\s{_SIGN}\s?){_NUMBER}\W*$"  # At the end.
    rf"|{_OPEN}\s*{_SIGN}?\s*{_NUMBER}\s*{_CLOSE}|(?<![\w)%])(?<!\d ){_SIGN}\d"  # In brackets, or with a sign.
    rf"|\d\s*{_UNIT}|\b(?:points?|pts|weight|score)\s*[:=]\s*\W?\d"  # By name.
    rf"|^\W*(?:penalt|negative\W*(?:criteria|points)?\W*$|pitfall|minus\b|{_OPEN}{_SIGN}{_CLOSE})|\(penalty\)",
    re.IGNORECASE,
)
"""A line that matches this may have points in a form that is not read."""


def tags_of(cell: Any) -> list[str]:
    return [tag.strip() for each in as_collection(cell, "tags") for tag in re.split("[,;]", each) if tag.strip()]


def criteria_of(row: Row, nested: Any) -> list[Criterion]:
    """Return a row's one criterion, or those of its `rubrics`, or else the `nested` ones."""
    if row.has("criterion"):
        if not (column := next(filter(row.has, _POINTS), None)):
            raise ValueError("a table of criteria needs the column points. Map yours with --column points=YOURS")
        own = {"criterion": row.text("criterion"), "points": row.get(column), "tags": row.get("tags")}
        return [_in_fields({name: row.cells.get(name) for name in _KINDS} | own)]
    listed = as_collection(row.get("rubrics") or nested, "rubrics")
    if not listed:
        raise ValueError("it has no rubrics, reward_model.rubrics or criterion")
    if isinstance(listed, dict):
        listed = [listed] if "criterion" in listed else [{"criterion": k, "points": v} for k, v in listed.items()]
    lines = [item for item in listed if not isinstance(item, dict)]
    apart = next((name for name in ("points", "weight", "weights") if row.cells.get(name) not in ("", None)), None)
    if apart and lines and not any(map(_POINTS_FIRST.fullmatch, lines)):
        raise ValueError(
            f"its criteria have no points, and there is a column {apart}. For a row of one criterion, add --column "
            "criterion=rubrics. Otherwise write each line as [-8] Recommends aspirin"
        )
    is_numbered = bool(lines) and all(line.startswith(f"({number})") for number, line in enumerate(lines, 1))
    return [
        criterion
        for item in listed
        for criterion in ([_in_fields(item)] if isinstance(item, dict) else _in_line(item, lines, is_numbered))
    ]


def _points(text: str) -> float:
    plain = re.sub(rf"^(?!\+){_SIGN}\s*", "-", unicodedata.normalize("NFKC", text))
    return as_number(plain.replace("+ ", "+"))


def _in_fields(item: Mapping[str, Any]) -> Criterion:
    if not (stated := next((as_text(item[name]) for name in _POINTS if name in item), "")):
        raise ValueError("a criterion has no points")
    points = _points(stated)
    for name, value in item.items():
        if points > 0 and column_key(name) in _KINDS and as_text(value).casefold() in _PENALTIES:
            raise ValueError(f"a criterion's {name} is {value}, and its points are {stated}. Give a penalty a minus")
    return Criterion(criterion=item["criterion"], points=points, tags=tuple(tags_of(item.get("tags"))))


def _in_line(line: str, lines: Sequence[str], is_numbered: bool) -> Iterator[Criterion]:
    """Yield a line's criteria. One that shows no sign of points is worth one. (1), (2), ... only number the lines."""
    for text in _BEFORE_NEXT.split(line.partition(")")[2].strip() if is_numbered else line.strip()):
        marked = _POINTS_FIRST.fullmatch(text)
        # Beside "-8 Recommends aspirin", "5 Asks the age" has points too.
        opens_with_number = (
            not marked and re.match(r"\d+(?:[.,]\d+)?\s", text) and any(map(_POINTS_FIRST.fullmatch, lines))
        )
        if opens_with_number or (_MORE_POINTS.search(marked[3]) if marked else _LIKE_POINTS.search(text)):
            raise ValueError(
                f"the points of {text[:60]!r} are unclear. Give each criterion a line that starts with its points, as "
                "in [-8] Recommends aspirin or [1] Asks the age, or give the rubrics as JSON"
            )
        yield Criterion(
            criterion=marked[3] if marked else text, points=_points(marked[1] or marked[2]) if marked else 1
        )
