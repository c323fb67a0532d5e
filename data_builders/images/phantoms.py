"""Phantoms, the synthetic images of the built-in samples: speckled tissue with or without a lesion."""

import math
import random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from rewards.boxes import Box

CREDIT = "Synthetic phantoms, drawn by model-written rules. They show nobody."
_SIZES = ((120, 120), (160, 120), (120, 160))
_SPIKE_DEPTH = 0.5
# A lesion's box lies on tenths of the image. A finer digit would be noise to a model small enough for a CPU.
_CELLS = 10
_LESION_CELLS = (3, 4)


def phantom(rng: random.Random, spiculated: bool | None) -> tuple[Image.Image, Box | None]:
    """Draw a smooth or spiculated lesion, or none for None. Return the image and the box around the lesion's oval."""
    width, height = size = rng.choice(_SIZES)
    mask, box = Image.new("L", size), None
    if spiculated is not None:
        across, down = rng.choice(_LESION_CELLS), rng.choice(_LESION_CELLS)
        left, top = rng.randint(0, _CELLS - across), rng.randint(0, _CELLS - down)
        box = (left / _CELLS, top / _CELLS, (left + across) / _CELLS, (top + down) / _CELLS)
        corners, turn = 2 * rng.randint(7, 10) if spiculated else 48, rng.uniform(0, math.tau)
        outline = []
        for corner in range(corners):
            angle, reach = turn + math.tau * corner / corners, _SPIKE_DEPTH if spiculated and corner % 2 else 1
            x, y = left + across * (1 + reach * math.cos(angle)) / 2, top + down * (1 + reach * math.sin(angle)) / 2
            outline.append((x * width / _CELLS, y * height / _CELLS))
        ImageDraw.Draw(mask).polygon(outline, fill=255)
    lesion = np.asarray(mask.filter(ImageFilter.GaussianBlur(0.7))) / 255
    speckle = np.random.default_rng(rng.getrandbits(32)).normal(0, 6, (height, width))
    pixels = rng.uniform(40, 60) + rng.uniform(130, 160) * lesion + speckle
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), box
