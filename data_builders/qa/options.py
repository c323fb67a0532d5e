"""Read a multiple-choice question's options from a row, and find which of them its answer names."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from data_builders.cells import as_collection
from data_builders.prompt_columns import OPTION_CELLS, option_cells
from data_builders.reader import Row, as_label, as_text
from envs.core.errors import UserError
from envs.core.reader import option_worded
from envs.qa.case import LETTERS
from rewards.answers import only

_LIST_IN_QUESTION = re.compile(r"\s(?:Answer Choices|Options):\s*(?=\(A\))")
_FIRST_ON_A_LINE = re.compile(r"\n(?=\(?A[.):] )")
_LETTERED = re.compile(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", re.DOTALL)


def question_and_options(row: Row) -> tuple[str, tuple[str, ...]]:
    """Return the question without any list of options at its end, and the options."""
    question, *listed = _LIST_IN_QUESTION.split(row.text("question"), maxsplit=1)
    cell = next(filter(None, map(row.get, OPTION_CELLS)), None)
    options = _in_one_cell(cell) or _in_columns(row) or _in_text("".join(listed))
    # Lines with letters may be statements, as in "How many of these are true?". Then the answer names none of them.
    if not options and (first := _FIRST_ON_A_LINE.search(question)):
        lines = [line.strip() for line in question[first.end() :].split("\n") if line.strip()]
        options = _without_letters(lines) or []
        if not row.has("answer") or any(
            FORMATS[name](row.text("answer"), options) is not None for name in ("letter", "text")
        ):
            return _without_list(question, options), tuple(options)
        options = []
    while options and not options[-1]:
        options.pop()
    if len(options) > len(LETTERS):
        raise ValueError(
            f"it has {len(options)} options, and at most {len(LETTERS)} can have a letter. Keep fewer, or list them in "
            "the question and give the answer as text"
        )
    if "" in options:
        raise ValueError(f"option {LETTERS[options.index('')]} is empty, and a later one is not")
    return _without_list(question, options), tuple(options)


def _without_list(question: str, options: Sequence[str]) -> str:
    """Cut the options off a question that lists them too. Their letters there would be wrong after shuffling."""
    first = options and re.search(rf"\s\(?[Aa][.):] ?{re.escape(options[0])}", question)
    if not first or not all(option in question[first.start() :] for option in options):
        return question
    return re.sub(r"(?i)\b(?:answer )?(?:options|choices):$", "", question[: first.start()].rstrip()).rstrip()


def _without_letters(texts: Sequence[str]) -> list[str] | None:
    marked = [found for text in texts if (found := _LETTERED.fullmatch(text)) and found[2]]
    in_order = tuple(found[1].upper() for found in marked) == LETTERS[: len(texts)]
    return [found[2] for found in marked] if in_order and len(texts) > 1 else None


def _in_one_cell(cell: Any) -> list[str]:
    items = as_collection(cell, "options")
    if isinstance(items, list) and items and all(isinstance(each, dict) for each in items):
        items = {each.get("letter") or each["key"]: each.get("content", each.get("value")) for each in items}
    if isinstance(items, dict):
        by_letter = {str(letter).upper(): as_text(text) for letter, text in items.items()}
        if set(by_letter) != set(LETTERS[: len(by_letter)]):
            raise ValueError("the options' keys must be the letters from A on")
        return [by_letter[letter] for letter in sorted(by_letter)]
    texts = list(map(as_text, items))
    if len(texts) == 1:
        return _in_text(texts[0]) or texts
    return _without_letters(texts) or texts


def _in_columns(row: Row) -> list[str]:
    texts = option_cells(row)
    while texts and not texts[-1]:
        texts.pop()
    return _without_letters(texts) or texts


def _in_text(text: str) -> list[str]:
    """Split "(A) one (B) two" at each next letter, so that "(C) both (A) and (B)" stays whole."""
    if not text.startswith("(A)"):
        return []
    options, rest = [], text.removeprefix("(A)")
    for letter in LETTERS[1:]:
        option, found, rest = rest.partition(f"({letter})")
        options.append(option.strip())
        if not found:
            return options
    return [*options, rest.strip()]


def _by_letter(answer: str, options: Sequence[str]) -> int | None:
    if not (found := _LETTERED.fullmatch(answer)) or found[1].upper() not in LETTERS[: len(options)]:
        return None
    place = LETTERS.index(found[1].upper())
    return place if not found[2] or option_worded(found[2], [options[place]]) == 0 else None


def _counting_from(first: int) -> Callable[[str, Sequence[str]], int | None]:
    return lambda answer, options: {str(first + place): place for place in range(len(options))}.get(as_label(answer))


FORMATS = {"letter": _by_letter, "text": option_worded, "from_0": _counting_from(0), "from_1": _counting_from(1)}
"""A file's answers name their options in one of these ways."""


def right_letters(rows: Sequence[tuple[str, str, Sequence[str]]], formats: Sequence[str]) -> list[str]:
    """Return each row's right letter. Refuse a file that no format fits, or that two formats read differently."""
    read = {name: [FORMATS[name](answer, options) for _, answer, options in rows] for name in formats}
    fitting = {name: [place for place in places if place is not None] for name, places in read.items()}
    best = max(formats, key=lambda name: len(fitting[name]))
    if None in read[best] and {"letter", "text"} <= read.keys():  # People mix these two, which is clear if they agree.
        mixed = [only({*pair} - {None}) for pair in zip(read["letter"], read["text"], strict=True)]
        if None not in mixed:
            return [LETTERS[place] for place in mixed if place is not None]
    if None in read[best]:
        place, answer, _ = rows[read[best].index(None)]
        how = f" in the format {best}, which the file's other answers have" if fitting[best] else ""
        raise UserError(f"{place}: the answer {answer[:40]!r} names none of the options{how}.")
    for other in formats:
        if None not in read[other] and read[other] != read[best]:
            place, answer, _ = next(row for row, a, b in zip(rows, read[best], read[other], strict=True) if a != b)
            raise UserError(
                f"{place}: the answer {answer[:40]!r} may name either of two options, and the file's other answers "
                f"leave that open. Add --answer_format {best} or --answer_format {other}."
            )
    return [LETTERS[place] for place in fitting[best]]
