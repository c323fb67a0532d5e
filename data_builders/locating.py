"""Find a data set's files in the folder that it came in."""

from collections.abc import Sequence
from pathlib import Path

from envs.core.errors import UserError

_DEPTH = 3


def look_for(folder: Path, patterns: Sequence[str]) -> Path | None:
    """Return the shallowest file that matches. Ties go to the first pattern, then to the last (newest) name."""
    level = [folder]
    for depth in range(_DEPTH + 1):
        for pattern in patterns:
            if found := sorted(file for each in level for file in each.glob(pattern)):
                return found[-1]
        level = [inner for each in level for inner in each.glob("*/")] if depth < _DEPTH else []
    return None


def require(path: Path, patterns: Sequence[str]) -> Path:
    """Return `path` if it is a file, or else the file in it that matches a pattern. Finding none is an error."""
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    found = path if path.is_file() else look_for(path, patterns)
    if found is None:
        raise UserError(f"{path} holds no {' or '.join(patterns)}.")
    return found
