"""Cases for `medrl predict`. Each has a made-up label, since its type needs one, and nothing reads it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_builders.columns import column_key
from data_builders.decoding import read_text
from data_builders.images.files import find_image, is_image
from data_builders.images.gallery import Gallery, Stored
from data_builders.reader import Reader, Row
from data_builders.records import SUFFIXES
from data_builders.report.examples import shown_views
from data_builders.report.source import View, view_named
from envs.comparative.case import ComparativeCase
from envs.comparative.env import Comparative
from envs.core import Case, Env
from envs.core.errors import UserError
from envs.grounding.case import GroundingCase
from envs.grounding.env import Grounding
from envs.report.case import ReportCase
from envs.report.env import Report
from envs.selfplay.case import Label, NoteCase
from envs.selfplay.env import SelfPlay
from envs.selfplay.notes import sentences_of


@dataclass(frozen=True)
class Request:
    path: Path
    reader: Reader
    image_dirs: Sequence[Path]
    phrase: str | None
    classes: Sequence[str]


@dataclass(frozen=True)
class Unlabelled:
    case: Case
    origin: dict[str, Any]
    """What tells the user which of their inputs it is."""


def read(env: Env[Any], request: Request, gallery: Gallery) -> list[Unlabelled]:
    if isinstance(env, SelfPlay):
        return [_note(number, row) for number, row in enumerate(_note_rows(request))]
    if not isinstance(env, Grounding | Comparative | Report):
        raise UserError("`medrl predict` is for selfplay, grounding, comparative and report. Use `medrl eval`.")
    if isinstance(env, Comparative) and len(set(request.classes)) < 2:
        raise UserError("Name the classes that the model was trained on, in their order: --classes benign,malignant.")
    studies: dict[object, list[tuple[Row, View]]] = {}
    for number, row in enumerate(_image_rows(request)):
        view = View(
            find_image(row.text("image"), [*request.image_dirs, _base(request.path)]), view_named(row.text("view"))
        )
        together = isinstance(env, Report) and row.text("study")
        studies.setdefault((row.text("patient"), together) if together else number, []).append((row, view))
    gallery.load({view.path: row.place for members in studies.values() for row, view in members})
    found = []
    for members in studies.values():
        with gallery.row(members[0][0].place), members[0][0].parsing():
            found.append(_images(env, members, request, gallery))
    return found


def _base(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _files(path: Path, wanted: Callable[[Path], bool], column: str) -> list[tuple[Path, Row]]:
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    inside = (file for file in sorted(path.rglob("*")) if file.is_file() and not file.name.startswith("."))
    files = [file for file in inside if wanted(file)] if path.is_dir() else [path]
    if not files:
        raise UserError(f"{path} holds no {'.txt file' if column == 'note' else 'image'}.")
    names = (str(file.relative_to(_base(path))) for file in files)
    return [
        (file, Row(str(file), {"id": name, column_key(column): name})) for file, name in zip(files, names, strict=True)
    ]


def _image_rows(request: Request) -> list[Row]:
    if request.path.is_file() and request.path.name.lower().endswith((*SUFFIXES, ".csv.gz")):
        optional = ["id", "phrase", "patient", "study", "view", "indication"]
        return list(request.reader.rows(request.path, ["image"], optional))
    return [row for _, row in _files(request.path, is_image, "image")]


def _note_rows(request: Request) -> list[Row]:
    if request.path.is_file() and request.path.suffix.lower() != ".txt":
        return list(request.reader.rows(request.path, ["note"], ["id"]))
    files = _files(request.path, lambda file: file.suffix.lower() == ".txt", "note")
    return [Row(row.place, {**row.cells, "note": read_text(file, request.reader.encoding)}) for file, row in files]


def _note(number: int, row: Row) -> Unlabelled:
    with row.parsing():
        sentences, truth = sentences_of(row.text("note")), Label(has_error=False)
        case = NoteCase(id=row.place, patient=row.place, sentences=sentences, ground_truth=truth, labelled=False)
    return Unlabelled(case, {"id": row.text("id") or f"row-{number + 1}"})


def _images(env: Env[Any], members: list[tuple[Row, View]], request: Request, gallery: Gallery) -> Unlabelled:
    row, views = members[0][0], [view for _, view in members]
    views = shown_views(views, frontal_only=False) if isinstance(env, Report) else views
    if not views:
        raise ValueError("it has no frontal or lateral view")
    pictures: list[Stored] = [gallery.picture(view.path, row.place) for view in views]
    origin: dict[str, Any] = {"id": row.text("id") or row.text("study") or row.text("image")}
    origin["images"] = [each.text("image") for each, view in members if view in views]
    usual: dict[str, Any] = {"id": row.place, "patient": row.place, "images": pictures}
    if isinstance(env, Comparative):
        return Unlabelled(
            ComparativeCase(**usual, classes=tuple(request.classes), ground_truth=request.classes[0]), origin
        )
    if isinstance(env, Grounding):
        if not (phrase := row.text("phrase") or request.phrase):
            raise ValueError("nothing says what to find. Add --phrase TEXT, or a column phrase")
        question = env.wording.question(phrase, origin["id"])
        case = GroundingCase(**usual, question=question, source="unlabelled", label=phrase, ground_truth=())
        return Unlabelled(case, origin | {"phrase": phrase, "size": pictures[0].original_size})
    kinds = tuple(view.kind for view in views)
    return Unlabelled(ReportCase(**usual, views=kinds, indication=row.text("indication"), findings="None."), origin)
