"""The layouts of the public question sets and of a user's table, and how a row of each is read."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from data_builders.images.store import StoredImage
from data_builders.prompt_columns import OPTION_CELLS, OPTION_COLUMN, option_cells
from data_builders.reader import GROUPING, Row, as_collection, as_label, as_number, as_text, column_key, is_missing
from envs.core.choices import option_worded
from envs.core.errors import UserError
from envs.qa.case import ANY_ANSWER, LETTERS, ImageQuestion, Kind, Question
from rewards import answers
from rewards.answers import only

_LIST_IN_QUESTION = re.compile(r"\s(?:Answer Choices|Options):\s*(?=\(A\))")
_FIRST_ON_A_LINE = re.compile(r"\n(?=\(?A[.):] )")
_LETTERED = re.compile(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", re.DOTALL)

_NUMERIC_DATE = re.compile(r"(\d{1,2})[/.](\d{1,2})[/.](\d{4})")
_DATE = re.compile(rf"{_NUMERIC_DATE.pattern}|\d{{4}}[-/]\d\d[-/]\d\d(?:[ T]00:00:00)?")
_OWN_COLUMNS = ("kind", "lower", "upper", "also_accepted", "explanation", "category", "id")


@dataclass
class Entry:
    """One row's question, before its images are loaded and its answer is matched with an option."""

    question: str
    answer: str
    kind: str
    options: tuple[str, ...] = ()
    more: dict[str, Any] = field(default_factory=dict)
    """Further fields of the case."""
    id: str = ""
    patient: str = ""
    group: str = ""
    split: str | None = None
    images: list[str | bytes] = field(default_factory=list)
    explanation: str = ""
    """The reasoning that SFT teaches before the answer."""

    def case(self, name: str, patient: str, images: Sequence[StoredImage] = ()) -> Question:
        fields = {"question": self.question, "kind": self.kind, "options": self.options, **self.more}
        fields |= {"id": name, "patient": patient, "group": self.group or None, "ground_truth": self.answer}
        return (ImageQuestion if images else Question).model_validate(fields | {"images": list(images)})


@dataclass(frozen=True)
class Layout:
    name: str
    credit: str
    required: tuple[str, ...]
    """A file with all of these fields has this layout."""
    optional: tuple[str, ...]
    """Every layout may have `context` and `image` too."""
    read: Callable[[Row], Entry]
    answer_formats: tuple[str, ...] = ("letter",)
    shares_images: bool = False
    """Whether the makers' splits have images in common, so that an image is no patient who must be in one."""


def layout_of(fields: Collection[str], first: dict[str, Any]) -> Layout | None:
    """Return the layout of a file with these field keys and this first record, or None if it has no questions."""
    lists_options = any(isinstance(cell, str) and "Answer Choices: (A)" in cell for cell in first.values())
    # VQA-RAD and SLAKE have no options. A table with their fields and with options is a user's own.
    has_options = any(key in fields for key in OPTION_CELLS) or bool(option_cells(Row("", dict.fromkeys(fields, "-"))))
    public = (each for each in _PUBLIC if not (has_options and each.shares_images))
    layouts = (*public, *[_MEDXPERTQA] * lists_options, OWN_TABLE)
    return next((each for each in layouts if all(column_key(name) in fields for name in each.required)), None)


def without_none(row: Row) -> Row:
    """Return the row without the cells that say None, but for its answer and options, where that is a real word."""
    missing = (key for key, cell in row.cells.items() if is_missing(cell))
    emptied = {key: "" for key in missing if key != "answer" and not OPTION_COLUMN.fullmatch(key)}
    return replace(row, cells={**row.cells, **emptied})


def _question_and_options(row: Row) -> tuple[str, tuple[str, ...]]:
    """Return the question without any list of options at its end, and the options."""
    question, *listed = _LIST_IN_QUESTION.split(row.text("question"), maxsplit=1)
    cell = next(filter(None, map(row.get, OPTION_CELLS)), None)
    options = _in_one_cell(cell) or _in_columns(row) or _in_text("".join(listed))
    # Lines with letters may be statements, as in "How many of these are true?". Then the answer names none of them.
    if not options and (first := _FIRST_ON_A_LINE.search(question)):
        lines = [line.strip() for line in question[first.end() :].split("\n") if line.strip()]
        options = _without_letters(lines) or []
        if not row.has("answer") or any(
            _FORMATS[name](row.text("answer"), options) is not None for name in ("letter", "text")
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


_FORMATS = {"letter": _by_letter, "text": option_worded, "from_0": _counting_from(0), "from_1": _counting_from(1)}
"""The ways in which a file's answers may name their options."""


def right_letters(rows: Sequence[tuple[str, str, Sequence[str]]], formats: Sequence[str]) -> list[str]:
    """Return each row's right letter. Refuse a file that no format fits, or that two formats read differently."""
    read = {name: [_FORMATS[name](answer, options) for _, answer, options in rows] for name in formats}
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


def _kind_of(answer: str) -> str:
    if answers.normalize(answer) in ("yes", "no", "maybe", "true", "false"):
        return "yes_no"
    if _DATE.fullmatch(answer) or (len(answer.split()) == 3 and "/" not in answer and answers.read_date(answer)):
        return "date"
    if re.fullmatch(r"[+\N{MINUS SIGN}-]?(?:\d+(?:,\d+)*(?:\.\d+)?|\.\d+)(?:[eE][+-]?\d+)?", answer):
        return "number"
    return "weeks" if re.fullmatch(r"\d+ weeks?,?(?: and)? \d days?", answer, re.IGNORECASE) else "text"


def _number_spelling(answer: str) -> str:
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


_SPELLINGS: dict[str, Callable[[str], str]] = {
    "yes_no": lambda answer: answers.read_yes_no(answer) or answer,
    "number": _number_spelling,
    "date": _date,
}


def context_of(row: Row) -> str:
    return " ".join(map(as_text, cell)) if isinstance(cell := row.get("context"), list) else row.text("context")


def _choice(row: Row, answer: str, **fields: Any) -> Entry:
    question, options = _question_and_options(row)
    return Entry(question, answer, "choice", options, id=row.text("id"), **fields)


def _medqa(row: Row) -> Entry:
    return _choice(row, row.text("answer_idx"), group=row.text("meta_info"))


def _medxpertqa(row: Row) -> Entry:
    labels = as_collection(row.get("label"), "label")
    if len(labels) != 1:
        raise ValueError("label must have exactly one letter")
    group = row.text("body_system") or row.text("subject_name")
    return _choice(row, as_text(labels[0]), group=group)


def _pubmedqa(row: Row) -> Entry:
    # LONG_ANSWER and the fields that end in _pred give the answer away, and are not read.
    passages = as_collection(row.get("contexts") or row.get("context"), "contexts")
    context = "\n".join(passages["contexts"] if isinstance(passages, dict) else passages)
    more, name = {"context": context, "allows_maybe": True}, row.text("id") or row.text("pubid")
    return Entry(row.text("question"), row.text("final_decision").casefold(), "yes_no", more=more, id=name)


def _medcalc(row: Row) -> Entry:
    answer, more = row.text("Ground Truth Answer"), dict[str, Any](context=row.text("Patient Note"))
    kind = "date" if row.text("Output Type").casefold() == "date" else "weeks" if "week" in answer else "number"
    if kind == "number":
        answer = _number_spelling(answer)
        if row.text("Output Type").casefold() == "decimal":
            more["lower"], more["upper"] = sorted(as_number(row.text(f"{end} Limit")) for end in ("Lower", "Upper"))
    elif kind == "weeks" and (age := answers.read_weeks(answer)):
        answer = f"{age[0]} weeks, {age[1]} days"
    entry = Entry(row.text("question"), answer, kind, more=more, id=row.text("Row Number"), group=row.text("Category"))
    return replace(entry, explanation=row.text("Ground Truth Explanation"))


def _visual(row: Row, image: str) -> Entry:
    answer = row.text("answer")
    kind = "yes_no" if answers.normalize(answer) in ("yes", "no") else "text"
    # The makers' single file of VQA-RAD marks its test questions in this way.
    phrasing = row.text("phrase_type")
    return Entry(
        row.text("question"),
        answers.normalize(answer) if kind == "yes_no" else answer,
        kind,
        id=row.text("qid"),
        patient=row.text(image),
        group=row.text("answer_type").casefold(),
        split="test" if phrasing.startswith("test") else None,
        images=[row.text(image)],
    )


def _own(row: Row) -> Entry:
    question, options = _question_and_options(row)
    cell = row.get("answer")
    listed = cell if isinstance(cell, list) else [("no", "yes")[cell] if isinstance(cell, bool) else row.text("answer")]
    answer, *others = list(map(as_text, listed)) or [""]
    if options and others:
        raise ValueError("a multiple-choice question has one right answer")
    limits = {end: as_number(row.text(end)) for end in ("lower", "upper") if row.text(end)}
    kind = row.text("kind").casefold() or ("choice" if options else "number" if limits else _kind_of(answer))
    if kind not in get_args(Kind):
        raise ValueError(f"kind must be one of {', '.join(get_args(Kind))}. To ignore the column, add --column kind=")
    if answer and kind in _SPELLINGS:
        answer = _SPELLINGS[kind](answer)
    others += filter(None, map(as_text, as_collection(row.get("also_accepted"), "also_accepted")))
    more = {"also_accepted": others, **limits}
    entry = Entry(question, answer, kind, options, more, row.text("id"), row.patient, row.text("category"), row.split)
    return replace(entry, explanation=row.text("explanation"))


def _unanswered(row: Row) -> Entry:
    question, options = _question_and_options(row)
    kind = row.text("kind").casefold() or ("choice" if options else "text")
    return Entry(question, ANY_ANSWER.get(kind, "none"), kind, options, id=row.text("id"))


_PUBLIC = (
    Layout(
        "medcalc",
        "MedCalc-Bench: Khandekar et al., github.com/ncbi-nlp/MedCalc-Bench (CC BY-SA 4.0).",
        ("Patient Note", "Question", "Output Type", "Ground Truth Answer", "Lower Limit", "Upper Limit"),
        ("Row Number", "Category", "Ground Truth Explanation"),
        _medcalc,
    ),
    Layout(
        "pubmedqa",
        "PubMedQA: Jin et al., github.com/pubmedqa/pubmedqa (MIT).",
        ("question", "final_decision"),
        ("id", "pubid", "contexts"),
        _pubmedqa,
    ),
    Layout(
        "medmcqa",
        "MedMCQA: Pal et al., github.com/medmcqa/medmcqa.",
        ("question", "opa", "opb", "opc", "opd", "cop"),
        ("id", "subject_name"),
        # Its test set's answers are withheld, which some copies write as -1.
        lambda row: _choice(row, row.text("cop").replace("-1", ""), group=row.text("subject_name")),
        ("from_0", "from_1", "letter"),
    ),
    Layout(
        "medqa",
        "MedQA: Jin et al., github.com/jind11/MedQA.",
        ("question", "options", "answer_idx"),
        ("id", "meta_info"),
        _medqa,
        ("letter", "from_0", "from_1"),
    ),
    Layout(
        "vqa_rad",
        "VQA-RAD: Lau et al., Scientific Data 2018.",
        ("image_name", "question", "answer", "answer_type"),
        ("qid", "phrase_type"),
        lambda row: _visual(row, "image_name"),
        shares_images=True,
    ),
    Layout(
        "slake",
        "SLAKE: Liu et al., ISBI 2021.",
        ("img_name", "question", "answer", "answer_type"),
        ("qid", "q_lang"),
        lambda row: _visual(row, "img_name"),
        shares_images=True,
    ),
)
_MEDXPERTQA = Layout(
    "medxpertqa",
    "In the layout of MedXpertQA: Zuo et al., github.com/TsinghuaC3I/MedXpertQA (MIT). Its copies of MedQA and "
    "MedMCQA are by Jin et al. and Pal et al.",
    ("id", "question", "label"),
    ("options", "body_system", "subject_name"),
    _medxpertqa,
)
OWN_TABLE = Layout(
    "qa",
    "The user's own questions.",
    ("question", "answer"),
    (*OPTION_CELLS, *_OWN_COLUMNS, *GROUPING),
    _own,
    (*_FORMATS,),
)
UNANSWERED = replace(OWN_TABLE, required=("question",), optional=("id", *OPTION_CELLS, "kind"), read=_unanswered)
"""The user's table in `medrl predict`. Its questions get a made-up answer."""
KNOWN_FIELDS = {column_key(name) for each in (*_PUBLIC, _MEDXPERTQA, OWN_TABLE) for name in each.required}
