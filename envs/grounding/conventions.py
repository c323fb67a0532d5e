"""Convert boxes between each model family's format and ours, which runs from 0 to 1. No other module does."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from envs.core.imaging import Size
from rewards.boxes import Box

Name = Literal["radvlm", "qwen2_5_vl", "qwen3_vl", "medgemma"]

QWEN2_5_PIXELS = (3136, 12845056)
"""The fewest and most pixels that Qwen2.5-VL's published processor resizes an image to."""
_QWEN2_5_GRAIN = 28
_KEYS = {"qwen2_5_vl": "bbox_2d", "qwen3_vl": "bbox_2d", "medgemma": "box_2d"}


def native_to(model: str) -> Name:
    """Return the box convention for a `model_type` or a model's name. A model without its own gets RadVLM's."""
    letters = "".join(filter(str.isalnum, model.casefold()))
    marks: dict[str, Name] = {"qwen25vl": "qwen2_5_vl", "qwen3vl": "qwen3_vl", "gemma": "medgemma"}
    return next((name for mark, name in marks.items() if mark in letters), "radvlm")


def qwen2_5_size(size: Size, pixels: tuple[int, int]) -> Size:
    """Return the size to which Qwen2.5-VL's processor resizes an image."""
    least, most = pixels
    width, height = (round(side / _QWEN2_5_GRAIN) for side in size)
    if width * height * _QWEN2_5_GRAIN**2 > most:
        shrink = math.sqrt(size[0] * size[1] / most)
        width, height = (max(1, math.floor(side / shrink / _QWEN2_5_GRAIN)) for side in size)
    elif width * height * _QWEN2_5_GRAIN**2 < least:
        grow = math.sqrt(least / (size[0] * size[1]))
        width, height = (math.ceil(side * grow / _QWEN2_5_GRAIN) for side in size)
    return width * _QWEN2_5_GRAIN, height * _QWEN2_5_GRAIN


@dataclass(frozen=True)
class Convention:
    name: Name
    pixels: tuple[int, int] = QWEN2_5_PIXELS

    def write(self, boxes: Sequence[Box], size: Size, label: str) -> str:
        if self.name == "radvlm":
            return " and ".join(f"[{', '.join(f'{value:.2f}' for value in box)}]" for box in boxes) or "None"
        axes = self._axes(size)
        native = ([round(start + at * span) for at, (start, span) in zip(box, axes, strict=True)] for box in boxes)
        found = [{_KEYS[self.name]: list(self._in_order(box)), "label": label} for box in native]
        return json.dumps(found, ensure_ascii=False)

    def read(self, numbers: Sequence[float], size: Size) -> Box:
        """Convert a model's four numbers into a box from 0 to 1, clipped to the image."""
        pairs = zip(self._in_order(numbers), self._axes(size), strict=True)
        x1, y1, x2, y2 = (min(1.0, max(0.0, (value - start) / span)) for value, (start, span) in pairs)
        return x1, y1, x2, y2

    def _in_order(self, numbers: Sequence[float]) -> Sequence[float]:
        return [numbers[place] for place in (1, 0, 3, 2)] if self.name == "medgemma" else numbers

    def _axes(self, size: Size) -> list[tuple[float, float]]:
        """Return the image's offset and extent in the model's coordinates, for each of x1, y1, x2 and y2."""
        if self.name == "medgemma":  # It is shown the image in the middle of a square.
            return [(500 * (1 - side / max(size)), 1000 * side / max(size)) for side in size] * 2
        if self.name == "qwen2_5_vl":
            return [(0.0, float(side)) for side in qwen2_5_size(size, self.pixels)] * 2
        return [(0.0, 1000.0 if self.name == "qwen3_vl" else 1.0)] * 4
