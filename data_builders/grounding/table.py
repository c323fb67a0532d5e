"""A user's own table of boxes, or COCO's JSON."""

import posixpath
from collections.abc import Sequence
from pathlib import Path

from data_builders.grounding import coco
from data_builders.grounding.source import Region, Sample, Source, merged
from data_builders.images.gallery import find_image
from data_builders.locating import require
from data_builders.reader import Reader, Row, column_key
from data_builders.splits import split_named
from envs.core.episode import derive_seed
from envs.core.errors import UserError

PATTERNS = ("boxes.csv", "boxes.*")
_CORNERS = (("x1", "y1", "x2", "y2"), ("x_min", "y_min", "x_max", "y_max"))
_SIZED = (("x", "y", "w", "h"), ("x", "y", "width", "height"))
_PATIENT = ("patient", "patient_id")
_OPTIONAL = [*dict.fromkeys(sum(_CORNERS + _SIZED, ())), "image_width", "image_height", "phrase", *_PATIENT, "split"]
_NO_FINDING = ("", "nofinding", "normal", "none")


def read(path: Path, reader: Reader, image_dirs: Sequence[Path] = (), normalised: bool = False) -> Source:
    file = require(path, PATTERNS)
    samples, has_coordinates = [], False
    for row in reader.rows(file, ["image", "label"], _OPTIONAL, coco.records(file)):
        name, label = row.text("image"), row.text("label")
        region = region_of(row, normalised)
        has_coordinates |= region is not None
        if region and not label:
            raise UserError(f"{row.place}: the label is empty.")
        image, patient = find_image(name, [*image_dirs, file.parent]), row.text("patient") or row.text("patient_id")
        split, regions = split_named(row.text("split"), row.place), [region] if region else []
        name = posixpath.normpath(name.replace("\\", "/"))
        samples.append(
            Sample(row.place, image, name, label, row.text("phrase") or label, patient or name, split, regions)
        )
    if not has_coordinates:
        raise UserError(
            f"{file} has no box. Give the columns x1, y1, x2, y2, or x, y, w, h. Map one with --column NAME=YOURS."
        )
    spelling: dict[str, str] = {}
    for sample in samples:
        sample.label = spelling.setdefault(sample.label.casefold(), sample.label)
    absent = [each for each in samples if not each.regions and column_key(each.phrase) not in _NO_FINDING]
    _ask_for_something(samples)
    source = Source(file.absolute().parent.name or "boxes", "The user's own boxes.", [file], merged(samples))
    if all(sample.patient == sample.name for sample in samples):
        source.notes.append("There is no patient column, so each image counts as a patient of its own.")
    if absent:
        source.notes.append(
            f"{len(absent)} row(s) have a label and no box, and teach that it is absent. The first: {absent[0].place}."
        )
    return source


def region_of(row: Row, normalised: bool = False) -> Region | None:
    layouts = [names for names in _CORNERS + _SIZED if any(map(row.text, names))]
    if not layouts:
        return None
    names = max(layouts, key=lambda names: sum(bool(row.text(name)) for name in names))
    canvas = ("1", "1") if normalised else (row.text("image_width"), row.text("image_height"))
    return Region(row.place, tuple(map(row.text, names)), names in _SIZED, canvas)


def _ask_for_something(samples: Sequence[Sample]) -> None:
    """An image without a finding is asked for what others show. Asking it for "No finding" would answer itself."""
    findings = [(sample.label, sample.phrase) for sample in samples if sample.regions]
    for sample in samples:
        if not sample.regions and column_key(sample.phrase) in _NO_FINDING:
            sample.label, sample.phrase = findings[derive_seed(sample.name) % len(findings)]
