"""Read one short answer from a text: yes or no, a number, a date, a gestational age, or a few words.

Each reader returns None for a text that gives no answer or several, so that a list of guesses earns nothing.
"""

import math
import re
from collections.abc import Hashable, Iterable
from datetime import date
from typing import TypeVar

import regex

from rewards.names import joined, name_tokens, with_plain_dashes

_Value = TypeVar("_Value", bound=Hashable)

_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS.split())}
_OPENING_VERDICT = re.compile(r"(yes|no|maybe|true|false)\b(?!-\w| (?:idea|clue|answer|way|one)\b)")
_LATER_VERDICT = re.compile(
    r"\b(yes\b|(?:no|maybe|true|false)\b(?= ?(?:$|[^\w\s-]|(?:or|and|yes|no)\b)))", re.MULTILINE
)
_AS_YES_NO = {"true": "yes", "false": "no"}
# Digits within a name or a unit are no answer: CURB-65, kg/m2, m^2, mL/min/1.73, per 100.
_DIGIT_RUN = regex.compile(
    r"(?P<unit>(?<=[\p{L}_^]|\^[{(]?-?|\p{L}-|\p{L} ?/ ?|\bper ))?"
    r"(?P<number>(?:(?<!\w)-)?(?:(?<!\w)\.)?\d++(?:[.,]\d++)*+(?:e[+-]?\d++)?)"
)
_NUMBER = re.compile(r"-?(?:[1-9]\d{0,2}(?:,\d{3})+|\d*)(?:\.\d+)?(?:e[+-]?\d+)?")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH, _DAY = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?", r"(?P<day>\d{1,2})(?:st|nd|rd|th)?"
_DATE = regex.compile(
    r"\b(?:(?P<month>\d{1,2})/(?P<day>\d{1,2})/(?P<year>\d{4})|(?P<year>\d{4})[-/](?P<month>\d\d)[-/](?P<day>\d\d)"
    rf"|{_MONTH} {_DAY},? (?P<year>\d{{4}})|{_DAY} {_MONTH},? (?P<year>\d{{4}}))\b"
)
_WEEKS = regex.compile(
    r"(?<![\d.])(?P<weeks>\d{1,3})(?: ?w(?:eeks?|ks?)?(?![a-z])(?:\W{0,4}(?:and )?(?P<days>\d{1,3}) ?d(?:ays?)?\b)?"
    r"| ?[+,] ?(?P<days>[0-6])\b)"
)


def _plain(text: str) -> str:
    return with_plain_dashes(text.casefold()).strip()


def only(values: Iterable[_Value]) -> _Value | None:
    """Return the value if there is exactly one, however often it is repeated."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def normalize(text: str) -> str:
    """Return a short answer's `name_key`, without a leading article and with small numbers as digits."""
    words = name_tokens(text)
    if len(words) > 1 and words[0] in ("a", "an", "the") and words[1].isalpha():
        del words[0]
    return "" if words == ["-"] else joined(_DIGITS.get(word, word) for word in words)


def read_yes_no(text: str) -> str | None:
    """Return `yes`, `no` or `maybe` if the text opens with it. The "no" of "Yes, there is no fluid" is no verdict."""
    text = _plain(text).lstrip("\"'([")
    if not (first := _OPENING_VERDICT.match(text)):
        return None
    return only(_AS_YES_NO.get(word, word) for word in (first[1], *_LATER_VERDICT.findall(text)))


def read_number(text: str) -> float | None:
    """Return the text's number, whatever its unit. A range or a bound, such as <5, is no number."""
    if re.search(r"[<>≤≥]", text := _plain(text)):
        return None
    runs = _DIGIT_RUN.finditer(_DIGITS.get(text.rstrip("."), text))
    found = [run["number"] for run in runs if run["unit"] is None]
    if len(found) != 1 or not _NUMBER.fullmatch(found[0]):
        return None
    return number if math.isfinite(number := float(found[0].replace(",", ""))) else None


def read_date(text: str) -> date | None:
    """Return the text's date: month/day/year, year-month-day, or with the month's name."""
    try:
        return only(
            date(int(found["year"]), _month(found["month"]), int(found["day"]))
            for found in _DATE.finditer(_plain(text))
        )
    except ValueError:
        return None


def _month(text: str) -> int:
    return _MONTHS.index(text) + 1 if text in _MONTHS else int(text)


def read_weeks(text: str) -> tuple[int, int] | None:
    """Return the weeks and days of a gestational age, written as 34 weeks and 3 days, 34w3d, 34+3 or (34, 3)."""
    if re.search(r"\d", _WEEKS.sub("", text := _plain(text))):
        return None
    return only((int(found["weeks"]), int(found["days"] or 0)) for found in _WEEKS.finditer(text))
