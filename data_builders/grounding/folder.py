"""Read all the grounding data sets that one folder holds."""

from collections.abc import Sequence
from pathlib import Path

from data_builders.grounding import ms_cxr, padchest, table, vindr
from data_builders.grounding.source import Source
from data_builders.locating import look_for
from data_builders.reader import Reader
from envs.core.errors import UserError


def read(folder: Path, reader: Reader, image_dirs: Sequence[Path] = ()) -> list[Source]:
    if reader.columns or reader.where:
        raise UserError("--column and --where are for one set. Build it with its own command.")
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}.")
    found = [each.read(folder, reader, image_dirs) for each in (ms_cxr, padchest) if look_for(folder, each.PATTERNS)]
    # Kaggle's file has too common a name to go by.
    kaggle = [each for each in (folder, *sorted(folder.iterdir())) if any(each.glob("train/*.dicom"))]
    if place := folder if look_for(folder, vindr.PATTERNS) else next(iter(kaggle), None):
        found += [vindr.read(place, reader, image_dirs, single) for single in (False, True)]
    for file in sorted([*folder.glob("boxes.csv"), *folder.glob("*/boxes.csv")]):
        found.append(table.read(file, reader, image_dirs))
    if not found:
        names = [each.PATTERNS[0] for each in (ms_cxr, vindr, padchest, table)]
        raise UserError(f"{folder} holds no grounding set. Looked for: {', '.join(names)}.")
    return found
