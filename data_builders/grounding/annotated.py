"""Share what the readers of Pascal VOC and YOLO folders need: both have one annotation file for each image."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_builders.splits import as_split


@dataclass
class AnnotatedFolder:
    """This holds a folder's boxes as the rows of a table. Image paths start at `root`."""

    root: Path
    records: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    """Each is its place, for messages, and its cells."""
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    counts_from_1: bool = False

    def name_of(self, file: Path) -> str:
        return str(file.relative_to(self.root) if file.is_relative_to(self.root) else file)

    def split_of(self, file: Path) -> str | None:
        """Return the split that one of the file's folders is named for."""
        return next(filter(None, map(as_split, reversed(Path(self.name_of(file)).parent.parts))), None)

    def note(self, what: str, names: Sequence[object]) -> None:
        if names:
            self.notes.append(f"{len(names)} {what}. The first: {names[0]}.")


def files_under(folder: Path) -> list[Path]:
    """Return the files at any depth, without the hidden ones that editors and archivers leave."""
    found = (Path(inner, name) for inner, _, names in os.walk(folder, followlinks=True) for name in names)
    return sorted(f for f in found if not any(p.startswith((".", "__MACOSX")) for p in f.relative_to(folder).parts))


def mirrored(folder: Path, ours: Sequence[str], theirs: Sequence[str]) -> Iterator[Path]:
    """Yield `folder` with its last part that is one of `ours` replaced by each of `theirs`, and then `folder`."""
    if places := [place for place, part in enumerate(folder.parts) if part.casefold() in ours]:
        yield from (Path(*folder.parts[: places[-1]], name, *folder.parts[places[-1] + 1 :]) for name in theirs)
    yield folder
