"""Find image files by the names that tables give them."""

import os
from collections.abc import Sequence
from pathlib import Path

_SUFFIXES = (".dcm", ".dicom", ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".jp2", ".dcm.gz")


def is_image(file: Path) -> bool:
    """Return whether a folder's file is taken for an image. DICOM files often have no suffix."""
    return not file.suffix or file.name.lower().endswith(_SUFFIXES)


def find_image(name: str, folders: Sequence[Path]) -> Path:
    """Find the file for a table's path, which may use backslashes or lack its suffix. Default to the first tried."""
    relative = Path(name.replace("\\", "/"))
    places = [folder / inner / relative for folder in folders for inner in ("", "images")]
    candidates = (f"{place}{suffix}" for suffix in ("", *_SUFFIXES, *map(str.upper, _SUFFIXES)) for place in places)
    return Path(os.path.normpath(next(filter(os.path.isfile, candidates), places[0])))
