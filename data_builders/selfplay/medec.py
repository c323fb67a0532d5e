"""Build a self-play data set from MEDEC's MS and UW files."""

import re
from collections import defaultdict
from pathlib import Path

from data_builders.reader import Reader, Row, as_label
from data_builders.records import SUFFIXES
from data_builders.selfplay.cells import flag
from data_builders.selfplay.examples import NO_ERROR, UNTYPED_ERROR, Notes
from data_builders.selfplay.twins import case_names
from data_builders.splits import SPLIT_NAMES
from envs.core.errors import UserError
from envs.selfplay.case import Label, NoteCase
from envs.selfplay.notes import normalise
from envs.selfplay.wording import Wording

CREDIT = (
    "MEDEC: Ben Abacha, Yim, Fu, Sun, Yetisgen, Xia and Lin, Findings of ACL 2025, github.com/abachaa/MEDEC. "
    "The MS sets are CC BY 4.0; the UW sets need their data use agreement."
)
_REQUIRED = ["Text ID", "Sentences", "Error Flag", "Error Sentence ID", "Corrected Sentence"]
_OPTIONAL = ["Error Type", "Error Sentence"]
_SPLIT_WORDS = {split: "|".join(names) for split, names in SPLIT_NAMES.items()}
_NUMBERED = re.compile(r"(\d{1,6})(?:\s+|$)(.*)")


def build(path: Path, reader: Reader, wording: Wording, resplit: bool) -> Notes:
    files = _files(path)
    data = Notes("medec", "selfplay", CREDIT, files, wording=wording)
    cases, splits = [], []
    for file in files:
        found = [_case(row) for row in reader.rows(file, _REQUIRED, _OPTIONAL) if any(map(row.text, _REQUIRED))]
        cases += found
        splits += [None if resplit else _split_of(file)] * len(found)
    if not cases:
        raise UserError(f"{path} has no notes.")

    seen_in = defaultdict(set)
    for case, name, split in zip(cases, case_names(cases), splits, strict=True):
        seen_in[name].add(split)
        data.add(case.model_copy(update={"patient": f"{name}-{split}" if split else name}), split, twins=name)
    data.counts["cases, with twins as one"] = len(seen_in)
    data.counts["cases that the files put in several splits"] = sum(len(found) > 1 for found in seen_in.values())
    if not resplit and "train" not in splits:
        data.notes.append("No file is a training set, so there is no train.parquet. --resplit divides these notes.")
    return data


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # The repository keeps them one folder down.
    found = sorted(
        file
        for file in (*path.glob("*"), *path.glob("*/*"))
        if file.suffix.lower() in SUFFIXES and file.suffix.lower() != ".txt" and not file.name.startswith((".", "~$"))
    )
    if not (files := [file for file in found if "medec" in file.name.lower()] or found):
        raise UserError(f"{path} holds no MEDEC file.")
    return files


def _split_of(file: Path) -> str:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", file.stem).lower()
    said = [split for split, words in _SPLIT_WORDS.items() if re.search(rf"(?<![a-z])({words})(set)?(?![a-z])", name)]
    if len(said) != 1:
        raise UserError(
            f"The name of {file} must say one of training, validation and test. Rename it, or add --resplit."
        )
    return said[0]


def _case(row: Row) -> NoteCase:
    has_error = flag(row, "Error Flag")
    if has_error is None:
        raise UserError(f"{row.place}: Error Flag is empty. Use the file with the ground truth.")
    sentences = _sentences(row)
    with row.parsing():
        truth = Label(has_error=False)
        if has_error:
            place = _error_place(row, sentences)
            truth = Label(has_error=True, sentence=place, correction=row.text("Corrected Sentence"))
        group = (row.text("Error Type") or UNTYPED_ERROR) if has_error else NO_ERROR
        name = row.text("Text ID")
        return NoteCase(id=name, patient=name, group=group, sentences=tuple(sentences), ground_truth=truth)


def _sentences(row: Row) -> list[str]:
    """Split the Sentences cell. A line that starts with the next number begins a sentence; any other continues one."""
    sentences: list[str] = []
    for line in filter(None, map(str.strip, row.text("Sentences").split("\n"))):
        if (found := _NUMBERED.fullmatch(line)) and int(found[1]) == len(sentences):
            sentences.append(found[2])
        elif sentences:
            sentences[-1] += f" {line}"
        else:
            raise UserError(f"{row.place}: Sentences must have a sentence a line, numbered from 0.")
    return sentences


def _error_place(row: Row, sentences: list[str]) -> int:
    found = re.fullmatch(r"(\d{1,6})", as_label(row.text("Error Sentence ID")))
    if not found or int(found[1]) >= len(sentences):
        raise UserError(f"{row.place}: the note has an error, so Error Sentence ID must be 0 to {len(sentences) - 1}.")
    place, wrong = int(found[1]), normalise(row.text("Error Sentence"))
    if wrong != normalise(sentences[place]) and wrong and wrong in map(normalise, sentences):
        raise UserError(f"{row.place}: Error Sentence is not sentence {place}, which Error Sentence ID names.")
    return place
