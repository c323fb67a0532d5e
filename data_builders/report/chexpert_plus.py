"""Read CheXpert Plus, whose table has one row per image, with its study's report."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from data_builders.images.files import find_image
from data_builders.locating import require
from data_builders.reader import Reader
from data_builders.report.source import Source, Study, View, merged, view_named
from data_builders.splits import split_named
from envs.core.errors import UserError

CREDIT = "CheXpert Plus, by Chambon et al., Stanford AIMI. Its research use agreement applies."
_REQUIRED = ["path_to_image", "section_findings", "section_impression", "frontal_lateral", "deid_patient_id"]


def read(path: Path, reader: Reader, image_dirs: Sequence[Path], text_only: bool) -> Source:
    file = require(path, ["df_chexpert_plus_*.csv"])
    folders = [*image_dirs, file.parent, file.parent / "PNG"]
    return Source("chexpert-plus", CREDIT, [file], merged(_studies(file, reader, folders, text_only)))


def _studies(file: Path, reader: Reader, folders: Sequence[Path], text_only: bool) -> Iterator[Study]:
    for row in reader.rows(file, _REQUIRED, ["section_clinical_history", "split"]):
        image, patient = row.text("path_to_image").replace("\\", "/"), row.text("deid_patient_id")
        name = image.rpartition("/")[0]
        if not (name and patient):
            raise UserError(
                f"{row.place}: it needs a patient, and a path like train/patient1/study1/view1_frontal.jpg."
            )
        texts = [row.text(f"section_{part}") for part in ("findings", "impression", "clinical_history")]
        study = Study(row.place, name, patient, texts[0], texts[1], texts[2], split_named(row.text("split"), row.place))
        if not text_only:
            # The table names JPEG files, and the download holds PNG.
            found = [find_image(each, folders) for each in (image, f"{image.rpartition('.')[0]}.png")]
            image_file = next(filter(Path.is_file, found), found[0])
            study.views.append(View(image_file, view_named(row.text("frontal_lateral"))))
        yield study
