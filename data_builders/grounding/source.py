"""Define what every grounding source returns: samples of an image and a phrase, with boxes as the file has them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from data_builders.reader import as_number
from envs.core.errors import UserError
from envs.core.imaging import Size
from rewards.boxes import Box
from rewards.names import name_key

_LARGEST_SIDE = 9999
_PIXELS_OF_SLACK = 1.5
_SHAPE_SLACK = 0.02


@dataclass(frozen=True, slots=True)
class Region:
    """A region is a box not yet parsed. It stays text until the image is loaded, so a bad one fails only its sample."""

    place: str
    cells: tuple[str, ...]
    corner_and_size: bool = False
    canvas: tuple[str, str] = ("", "")
    """The coordinates refer to an image of this size, if the file states one. 1 by 1 means that they are normalised."""
    kind: str = ""
    """Only boxes of one kind are fused."""
    counts_from_1: bool = False
    """In Pascal VOC the first pixel is 1, and a box includes its last."""
    use: Literal["ground_truth", "difficult", "crowds"] = "ground_truth"
    """The field of the case that takes the box."""

    def box(self, size: Size) -> Box:
        if len(self.cells) != 4:
            raise UserError(f"{self.place}: a box has four numbers, and this has {len(self.cells)}.")
        x1, y1, x2, y2 = map(self._number, self.cells)
        if self.corner_and_size:
            x2, y2 = x1 + x2, y1 + y2
        width, height = map(self._number, self.canvas) if any(self.canvas) else size
        if (width, height) != (1, 1) and not abs(width * size[1] - height * size[0]) < _SHAPE_SLACK * width * size[1]:
            raise UserError(
                f"{self.place}: the image is {size[0]} x {size[1]}, not a copy of one of {width:g} x {height:g}."
            )
        shown = f"the box from ({x1:g}, {y1:g}) to ({x2:g}, {y2:g})"
        if self.counts_from_1 and (width, height) != (1, 1):
            x1, y1 = (start - 1 if start >= 1 else start for start in (x1, y1))  # Some tools write 0 at the edge.
        shares = (x1 / width, y1 / height, x2 / width, y2 / height)
        if any(abs(share - 0.5) > 0.5 + _PIXELS_OF_SLACK / side for share, side in zip(shares, size * 2, strict=True)):
            raise UserError(f"{self.place}: {shown} lies outside its image of {width:g} x {height:g}.")
        x1, y1, x2, y2 = (round(min(1.0, max(0.0, share)), 6) for share in shares)
        if x1 >= x2 or y1 >= y2:
            raise UserError(f"{self.place}: {shown} has no area.")
        if round((x2 - x1) * size[0], 2) <= 1 and round((y2 - y1) * size[1], 2) <= 1 and width > 1:
            advice = " If it is from 0 to 1, add --normalised." * (max(map(self._number, self.cells)) <= 1)
            raise UserError(f"{self.place}: {shown} is within one pixel.{advice}")
        return x1, y1, x2, y2

    def _number(self, cell: str) -> float:
        try:
            value = as_number(cell, most=_LARGEST_SIDE)
        except ValueError as error:
            raise UserError(f"{self.place}: {error}.") from error
        if not math.isfinite(value):
            raise UserError(f"{self.place}: a box needs numbers, and has {cell[:30]!r}.")
        return value


@dataclass(slots=True)
class Sample:
    place: str
    image: Path
    name: str
    """This is the image's name in the source."""
    label: str
    phrase: str
    patient: str
    split: str | None
    regions: list[Region] = field(default_factory=list)


@dataclass
class Source:
    name: str
    credit: str
    files: list[Path]
    samples: list[Sample]
    ability: str = "phrase_grounding"
    fuse_at: float | None = None
    """Several annotators' boxes are fused into one where their IoU is above this."""
    cohort: str = ""
    """Sources of one cohort show the same patients, and so are split together."""
    counts: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def merged(samples: Iterable[Sample]) -> list[Sample]:
    """Merge the samples of single rows into one sample for each image and phrase."""
    found: dict[tuple[Path, str], Sample] = {}
    for sample in samples:
        first = found.setdefault((sample.image, name_key(sample.phrase)), sample)
        if (first.patient, first.split) != (sample.patient, sample.split):
            raise UserError(f"{sample.place}: {sample.name} has another patient or split than in {first.place}.")
        if first is not sample:
            first.regions += sample.regions
    return list(found.values())
