"""Read MS-CXR, which has phrases from MIMIC-CXR's reports with their boxes."""

import re
from collections.abc import Sequence
from pathlib import Path

from data_builders.grounding import coco
from data_builders.grounding.source import Sample, Source, merged
from data_builders.grounding.table import region_of
from data_builders.images.files import find_image
from data_builders.locating import look_for, require
from data_builders.reader import Reader
from data_builders.splits import split_named
from envs.core.errors import UserError

PATTERNS = ("MS_CXR_Local_Alignment_*.csv", "MS_CXR_Local_Alignment_*.json")
CREDIT = "MS-CXR, by Boecking et al., on MIMIC-CXR, by Johnson et al. PhysioNet's credentialed licence applies."
_MIMIC_SPLIT = ("mimic-cxr-*-split.csv", "mimic-cxr-*-split.csv.gz")
_OPTIONAL = ["category_name", "x", "y", "w", "h", "image_width", "image_height", "split"]


def read(path: Path, reader: Reader, image_dirs: Sequence[Path] = ()) -> Source:
    file = require(path, PATTERNS)
    folders = [*image_dirs, file.parent, *([path] if path.is_dir() else [])]
    mimic_split = next(filter(None, (look_for(folder, _MIMIC_SPLIT) for folder in folders)), None)
    folders += [mimic_split.parent] if mimic_split else []
    records, samples = coco.records(file, reader.encoding), []
    for row in reader.rows(file, [] if records else ["path", "label_text"], _OPTIONAL, records):
        if not (region := region_of(row)) and records:
            continue  # A listed image that has no annotation.
        name, phrase = row.text("path").replace("\\", "/"), row.text("label_text")
        patient = re.search(r"(p\d+)/s\d+/", name)
        if not (patient and phrase and region):
            raise UserError(f"{row.place}: it needs a box, a label_text, and a path like files/p10/p1000/s5000/ID.jpg.")
        label, split = row.text("category_name") or row.text("label"), split_named(row.text("split"), row.place)
        image = find_image(name, folders)
        samples.append(Sample(row.place, image, name, label or "finding", phrase, patient[1], split, [region]))
    source = Source("MS-CXR", CREDIT, [file], merged(samples))
    if not any(sample.split for sample in samples):
        _take_mimics_split(source, mimic_split)
    return source


def _take_mimics_split(source: Source, file: Path | None) -> None:
    if file is None:
        source.notes.append(
            f"This MS-CXR file has no split, and there is no {_MIMIC_SPLIT[0]} beside it or the images. "
            "The split is drawn by patient, and is not the published one."
        )
        return
    source.files.append(file)
    rows = Reader().rows(file, ["dicom_id", "split"])
    splits = {row.text("dicom_id"): split_named(row.text("split"), row.place) for row in rows}
    for sample in source.samples:
        if sample.image.stem not in splits:
            raise UserError(f"{sample.place}: {sample.image.stem} is not in {file}.")
        sample.split = splits[sample.image.stem]
