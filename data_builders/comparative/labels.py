"""Read labelled images from a table, from Comparative-R1's all.jsonl, or from one folder per class."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_builders.columns import GROUPING
from data_builders.images.copies import original_name
from data_builders.images.files import find_image, is_image
from data_builders.reader import Reader, Row, as_label, as_text
from data_builders.splits import as_split, split_folders
from envs.core.errors import UserError

_TABLES = ("all.jsonl", "labels.csv")
_COLUMNS = ["image", "label", "fold", *GROUPING]
_CASE_NUMBER = re.compile(r"(?<![a-z])(?:case|patient)[ _-]?0*(\d+)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Labelled:
    place: str
    image: Path
    name: str
    label: str
    fold: str
    patient: str
    """The patient is empty if neither a column nor the image's name gives one."""
    is_test: bool = False
    """This is true if the table's split column puts the image in test."""


def read(path: Path, reader: Reader, image_dirs: Sequence[Path] = ()) -> tuple[list[Labelled], list[Path]]:
    """Return the labelled images, and a list of the table that they came from, which is empty for folders."""
    file = next((path / name for name in _TABLES if (path / name).is_file()), path)
    if not file.is_dir():
        return [_in_row(row, [*image_dirs, file.parent]) for row in reader.rows(file, [], _COLUMNS)], [file]
    if reader.columns or reader.where:
        raise UserError(f"--column and --where need a table, and {path} is a folder of classes.")
    if not (by_split := split_folders(path)):
        by_split = {path: ""}
        if len(_classes(path)) < 2:
            raise UserError(
                f"{path} holds neither {' nor '.join(_TABLES)}, nor a folder for each of two classes or more."
            )
    return [each for folder, split in by_split.items() for each in _in_folders(path, folder, split)], []


def _patient_in(name: str) -> str:
    """Return the last case or patient number in an image's path, since a folder may hold many patients."""
    return "".join(f"case {number}" for number in _CASE_NUMBER.findall(original_name(name))[-1:])


def _in_row(row: Row, folders: Sequence[Path]) -> Labelled:
    names, answer = row.get("image"), row.get("label")
    if isinstance(names, list) and len(names) != 1:
        raise UserError(f"{row.place}: it has {len(names)} images. Give one; the builder makes the comparisons.")
    name = as_text(names[0] if isinstance(names, list) else names).replace("\\", "/")
    label = as_text(answer.get("label") if isinstance(answer, dict) else answer)
    if name and not label and row.has("label"):
        raise UserError(
            f"{row.place}: it has no label. Fill it in, or leave such rows out with --where 'label!='. If a class is "
            "called None or NA, list it in --classes."
        )
    if not name or not label:
        raise UserError(
            f"{row.place}: it has no {'label' if name else 'image'}. The columns are: {', '.join(row.cells)[:200]}. "
            "Map one with --column NAME=COLUMN_IN_YOUR_FILE."
        )
    fold, patient = row.text("fold") or row.text("split"), row.patient
    label, fold = map(as_label, (label, fold))
    image, is_test = find_image(name, folders), as_split(row.text("split")) == "test"
    return Labelled(row.place, image, name, label, fold.casefold(), patient or _patient_in(name), is_test)


def _classes(root: Path) -> list[Path]:
    return sorted(folder for folder in root.iterdir() if folder.is_dir() and not folder.name.startswith("."))


def _in_folders(root: Path, parent: Path, split: str) -> Iterator[Labelled]:
    if not _classes(parent):
        raise UserError(f"{parent} holds no folder for each class.")
    for folder in _classes(parent):
        files = sorted(Path(inner, name) for inner, _, names in os.walk(folder, followlinks=True) for name in names)
        for file in files:
            name = file.relative_to(root).as_posix()
            if is_image(file) and "/." not in name:
                yield Labelled(f"the folder {folder}", file, name, folder.name, split, _patient_in(name))
