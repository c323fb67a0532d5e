"""Recognise the public question sets by their fields, and read a row of each, or of a user's table."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from data_builders.cells import as_collection
from data_builders.columns import GROUPING, column_key, is_missing
from data_builders.prompt_columns import OPTION_CELLS, OPTION_COLUMN, option_cells
from data_builders.qa.options import FORMATS, question_and_options
from data_builders.qa.spellings import SPELLINGS, kind_of, number_spelling
from data_builders.reader import Row, as_number, as_text
from envs.qa.case import Kind
from rewards import answers


@dataclass
class Entry:
    """An entry is one row's question, before its images are loaded and its answer is matched with an option."""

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


def context_of(row: Row) -> str:
    return " ".join(map(as_text, cell)) if isinstance(cell := row.get("context"), list) else row.text("context")


def _choice(row: Row, answer: str, **fields: Any) -> Entry:
    question, options = question_and_options(row)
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
        answer = number_spelling(answer)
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
    question, options = question_and_options(row)
    cell = row.get("answer")
    listed = cell if isinstance(cell, list) else [("no", "yes")[cell] if isinstance(cell, bool) else row.text("answer")]
    answer, *others = list(map(as_text, listed)) or [""]
    if options and others:
        raise ValueError("a multiple-choice question has one right answer")
    limits = {end: as_number(row.text(end)) for end in ("lower", "upper") if row.text(end)}
    kind = row.text("kind").casefold() or ("choice" if options else "number" if limits else kind_of(answer))
    if kind not in get_args(Kind):
        raise ValueError(f"kind must be one of {', '.join(get_args(Kind))}. To ignore the column, add --column kind=")
    if answer and kind in SPELLINGS:
        answer = SPELLINGS[kind](answer)
    others += filter(None, map(as_text, as_collection(row.get("also_accepted"), "also_accepted")))
    more = {"also_accepted": others, **limits}
    entry = Entry(question, answer, kind, options, more, row.text("id"), row.patient, row.text("category"), row.split)
    return replace(entry, explanation=row.text("explanation"))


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
_OWN_COLUMNS = ("kind", "lower", "upper", "also_accepted", "explanation", "category", "id")
OWN_TABLE = Layout(
    "qa",
    "The user's own questions.",
    ("question", "answer"),
    (*OPTION_CELLS, *_OWN_COLUMNS, *GROUPING),
    _own,
    (*FORMATS,),
)
KNOWN_FIELDS = {column_key(name) for each in (*_PUBLIC, _MEDXPERTQA, OWN_TABLE) for name in each.required}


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
