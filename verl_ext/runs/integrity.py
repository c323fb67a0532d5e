"""Check whether a checkpoint's files are complete and undamaged.

A checkpoint lists its files' sizes. torch's files are zip archives, which carry checksums of their own, and so can be
checked also in a checkpoint that has no such list.
"""

import zipfile
from collections.abc import Mapping
from pathlib import Path

_ONLY_FOR_RESUMING = ("optim_", "extra_state_", "data")


def file_sizes(folder: Path) -> dict[str, int]:
    return {str(file.relative_to(folder)): file.stat().st_size for file in sorted(folder.rglob("*")) if file.is_file()}


def damage(folder: Path, sizes: Mapping[str, int], weights_only: bool = False, read: bool = True) -> str | None:
    """Return a sentence about the first file that is not as it was saved. Without `read`, checksums are not tested."""
    for name in sizes or file_sizes(folder):
        file = folder / name
        if weights_only and (file.name.startswith(_ONLY_FOR_RESUMING) or name.startswith("critic/")):
            continue
        if not file.exists():
            return f"{file} is missing."
        if file.suffix != ".pt":  # People do edit a config or a chat template.
            continue
        if name in sizes and (size := file.stat().st_size) != sizes[name]:
            return f"{file} has {size:,} bytes, and was saved with {sizes[name]:,}."
        if not _is_whole_archive(file, read):
            return f"{file} is cut short or damaged."
    return None


def _is_whole_archive(file: Path, read: bool) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return not read or archive.testzip() is None
    except (zipfile.BadZipFile, OSError, EOFError, ValueError):
        return False
