"""Finding image files by the names that tables give them."""

import os
from collections.abc import Sequence
from pathlib import Path

_SUFFIXES = (".dcm", ".dicom", ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".jp2", ".dcm.gz")


def is_image(file: Path) -> bool:
    """Return whether a folder's file is taken for an image. DICOM files often have no suffix."""
    return not file.suffix or file.name.lower().endswith(_SUFFIXES)


def find_image(name: str, folders: Sequence[Path]) -> Path:
    """Return the file of a path from a table, which may be in Windows' form, or an id without its suffix.

    If the file is nowhere, return where it was first looked for.
    """
    relative = Path(name.replace("\\", "/"))
    places = [folder / inner / relative for folder in folders for inner in ("", "images")]
    candidates = (f"{place}{suffix}" for suffix in ("", *_SUFFIXES, *map(str.upper, _SUFFIXES)) for place in places)
    return Path(os.path.normpath(next(filter(os.path.isfile, candidates), places[0])))
