"""Read MIMIC-CXR's reports from their text files, with the tables and images of MIMIC-CXR-JPG."""

from collections.abc import Sequence
from pathlib import Path

from data_builders.decoding import read_text
from data_builders.images.files import find_image
from data_builders.locating import look_for, require
from data_builders.reader import Reader
from data_builders.report.sections import sections
from data_builders.report.source import Source, Study, View, view_named
from data_builders.splits import split_named
from envs.core.errors import UserError

CREDIT = "MIMIC-CXR, by Johnson et al. PhysioNet's credentialed licence applies."


def read(path: Path, reader: Reader, image_dirs: Sequence[Path], text_only: bool) -> Source:
    file = require(path, _table("split"))
    source, folders = Source("mimic-cxr", CREDIT, [file], []), [*image_dirs, file.parent, *([path] * path.is_dir())]
    positions = {}
    if not text_only:
        metadata = look_for(file.parent, _table("metadata"))
        if metadata is None:
            raise UserError(f"There is no {_table('metadata')[0]} beside {file}. It tells the views apart.")
        source.files.append(metadata)
        rows = reader.for_other_table().rows(metadata, ["dicom_id", "ViewPosition"])
        positions = {row.text("dicom_id"): view_named(row.text("ViewPosition")) for row in rows}
    studies: dict[str, Study] = {}
    for row in reader.rows(file, ["dicom_id", "study_id", "subject_id", "split"]):
        patient, name, image = f"p{row.text('subject_id')}", f"s{row.text('study_id')}", row.text("dicom_id")
        stem = f"files/{patient[:3]}/{patient}/{name}"
        if name not in studies:
            studies[name] = _study(row.place, name, patient, find_image(f"{stem}.txt", folders), reader.encoding)
            studies[name].split = split_named(row.text("split"), row.place)
        if not text_only:
            studies[name].views.append(View(find_image(f"{stem}/{image}.jpg", folders), positions.get(image, "")))
    source.studies = list(studies.values())
    return source


def _table(name: str) -> tuple[str, str]:
    return f"mimic-cxr-*-{name}.csv.gz", f"mimic-cxr-*-{name}.csv"


def _study(place: str, name: str, patient: str, report: Path, encoding: str | None) -> Study:
    try:
        text = read_text(report, encoding)
    except (OSError, UserError) as error:
        cause = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
        return Study(place, name, patient, "", "", problem=f"its report {report} cannot be read: {cause}")
    return Study(place, name, patient, *sections(text))
