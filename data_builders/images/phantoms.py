"""Drawn images for the built-in samples: speckled tissue, with a lesion or without."""

import math
import random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from rewards.boxes import Box

CREDIT = "Synthetic phantoms, drawn by model-written rules. They show nobody."
_SIZES = ((128, 128), (160, 128), (128, 160))
_SPIKE_DEPTH = 0.5


def phantom(rng: random.Random, spiculated: bool | None) -> tuple[Image.Image, Box | None]:
    """With a smooth lesion, a spiculated one, or for None without any; and the lesion's box."""
    width, height = size = rng.choice(_SIZES)
    mask = Image.new("L", size)
    if spiculated is not None:
        across, down = (rng.uniform(0.14, 0.24) * side for side in size)
        x, y = rng.uniform(across, width - across), rng.uniform(down, height - down)
        corners, turn = 2 * rng.randint(7, 10) if spiculated else 48, rng.uniform(0, math.tau)
        outline = []
        for corner in range(corners):
            angle, reach = turn + math.tau * corner / corners, _SPIKE_DEPTH if spiculated and corner % 2 else 1
            outline.append((x + reach * across * math.cos(angle), y + reach * down * math.sin(angle)))
        ImageDraw.Draw(mask).polygon(outline, fill=255)
    lesion = np.asarray(mask.filter(ImageFilter.GaussianBlur(0.7))) / 255
    speckle = np.random.default_rng(rng.getrandbits(32)).normal(0, 10, (height, width))
    pixels = rng.uniform(40, 90) + rng.uniform(90, 150) * lesion + speckle
    edges = mask.getbbox()
    box = edges and (edges[0] / width, edges[1] / height, edges[2] / width, edges[3] / height)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), box
