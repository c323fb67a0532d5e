"""Read a user's own table that has one row per image, with its study's report."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from data_builders.columns import GROUPING
from data_builders.images.copies import original_name
from data_builders.images.files import find_image
from data_builders.reader import Reader, as_label
from data_builders.report.source import Source, Study, View, merged, view_named

_TEXTS = ("findings", "impression", "indication")


def read(path: Path, reader: Reader, image_dirs: Sequence[Path], text_only: bool) -> Source:
    return Source("reports", "Your own data.", [path], merged(_studies(path, reader, image_dirs, text_only)))


def _studies(path: Path, reader: Reader, image_dirs: Sequence[Path], text_only: bool) -> Iterator[Study]:
    required = [*([] if text_only else ["image"]), "findings", "impression"]
    optional = [*(["image"] if text_only else []), "indication", "view", "thinking", *GROUPING]
    first_row: dict[int, int] = {}
    for number, row in enumerate(reader.rows(path, required, optional), 1):
        findings, impression, indication = texts = [row.text(name) for name in _TEXTS]
        patient, name = as_label(row.text("patient")), as_label(row.text("study"))
        if name:
            name = f"{patient}/{name}" if patient else name  # Studies are often numbered within a patient.
        else:
            name = f"row-{first_row.setdefault(hash((patient, *texts)), number) if patient else number}"
        image = row.text("image")
        copied = f"{row.split or ''}/{original_name(image)}" if original_name(image) != image else ""
        patient = row.joined_patient or patient or copied or name
        study = Study(row.place, name, patient, findings, impression, indication, row.split, row.text("thinking"))
        if image:
            study.views.append(View(find_image(image, [*image_dirs, path.parent]), view_named(row.text("view"))))
        yield study
