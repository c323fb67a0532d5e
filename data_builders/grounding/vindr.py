"""Read VinDr-CXR, in which several radiologists drew boxes around abnormalities. Their boxes are fused."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from data_builders.grounding.source import Sample, Source, merged
from data_builders.grounding.table import region_of
from data_builders.locating import require
from data_builders.reader import Reader
from envs.core.errors import UserError

PATTERNS = ("annotations_train.csv", "annotations_test.csv")
CREDIT = "VinDr-CXR, by Nguyen et al. PhysioNet's credentialed licence, or Kaggle's rules, apply."
_COLUMNS = ["image_id", "class_name", "x_min", "y_min", "x_max", "y_max"]
_FUSE_AT = 0.1


def read(path: Path, reader: Reader, image_dirs: Sequence[Path] = (), single: bool = False) -> Source:
    """Read one sample per image, or with `single`, one for each image and class that has a box."""
    first = require(path, (*PATTERNS, "train.csv"))
    beside = [first.with_name(name) for name in PATTERNS if path.is_dir()]
    files, samples = [file for file in beside if file.exists()] or [first], []
    for file in files:
        split = "test" if "test" in file.stem.casefold() else "train"
        folders = [root / inner for root in (*image_dirs, file.parent, file.parent.parent) for inner in (split, "")]
        for row in reader.rows(file, _COLUMNS):
            name, kind, region = row.text("image_id"), row.text("class_name"), region_of(row)
            normal = kind.casefold() == "no finding"
            if not (name and kind and (region or normal)):
                raise UserError(f"{row.place}: it needs an image_id, a class_name and, but for No finding, a box.")
            if single and normal:
                continue
            label, phrase = (kind, kind) if single else ("abnormality", "every abnormality")
            regions = [replace(region, kind=kind)] if region and not normal else []
            image = _dicom(name, folders)
            samples.append(Sample(row.place, image, f"{split}/{image.name}", label, phrase, name, split, regions))
    name = "VinDr-CXR-Single" if single else "VinDr-CXR"
    return Source(name, CREDIT, files, merged(samples), "abnormality_grounding", _FUSE_AT, cohort="VinDr-CXR")


def _dicom(name: str, folders: Sequence[Path]) -> Path:
    """Find an image's DICOM file. The boxes are in the original's pixels, and a converted copy may be smaller."""
    candidates = [folder / f"{name}{suffix}" for folder in folders for suffix in (".dicom", ".dcm")]
    return next(filter(os.path.isfile, candidates), candidates[0])
