"""Tell an answer's kind from how a table spells it, and give it one spelling."""

import re
from collections.abc import Callable

from data_builders.reader import as_number, as_text
from rewards import answers

_NUMERIC_DATE = re.compile(r"(\d{1,2})[/.](\d{1,2})[/.](\d{4})")
_DATE = re.compile(rf"{_NUMERIC_DATE.pattern}|\d{{4}}[-/]\d\d[-/]\d\d(?:[ T]00:00:00)?")


def kind_of(answer: str) -> str:
    if answers.normalize(answer) in ("yes", "no", "maybe", "true", "false"):
        return "yes_no"
    if _DATE.fullmatch(answer) or (len(answer.split()) == 3 and "/" not in answer and answers.read_date(answer)):
        return "date"
    if re.fullmatch(r"[+\N{MINUS SIGN}-]?(?:\d+(?:,\d+)*(?:\.\d+)?|\.\d+)(?:[eE][+-]?\d+)?", answer):
        return "number"
    return "weeks" if re.fullmatch(r"\d+ weeks?,?(?: and)? \d days?", answer, re.IGNORECASE) else "text"


def number_spelling(answer: str) -> str:
    if "." in answer and "," in answer and answers.read_number(answer) is not None:
        answer = answer.replace(",", "")
    if re.fullmatch(r"-?\d+\.\d*0", answer):  # A last zero shows the precision that an answer needs.
        return answer
    return as_text(as_number(answer)) or answer


def _date(answer: str) -> str:
    if found := _NUMERIC_DATE.fullmatch(answer):
        month, day = sorted(map(int, found.groups()[:2]))
        if month != day <= 12:
            raise ValueError(f"in {answer} the day or the month may come first. Write it as year-month-day")
        answer = f"{month}/{day}/{found[3]}"
    read = answers.read_date(answer.replace("T00:", " 00:"))
    return f"{read:%m/%d/%Y}" if read else answer


SPELLINGS: dict[str, Callable[[str], str]] = {
    "yes_no": lambda answer: answers.read_yes_no(answer) or answer,
    "number": number_spelling,
    "date": _date,
}
