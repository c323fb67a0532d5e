"""Define what the decoders of all image formats share: their error, their limits and the scaling to 8 bits."""

from typing import Any

import numpy as np
from PIL import Image

from data_builders import limits

_BLANK_SPREAD, _OUTLYING_SHARE = 24, 0.002


class BadImage(ValueError):
    """An image cannot be used. The message continues a sentence that starts with the file's name."""


def refuse_frames(count: int) -> None:
    if count > 1:
        raise BadImage(f"has {count} frames. Save the one to use as a file of its own")


def refuse_size(width: int, height: int) -> None:
    if width * height > limits.PIXELS:
        raise BadImage(f"has {width} x {height} pixels, and the limit is {limits.PIXELS:,} in all")


def scale_to_8_bits(pixels: Any, ends: Any = None) -> Image.Image:
    """Scale pixels to 8 bits. `ends` become black and white, and default to the finite extremes. NaN is black."""
    if ends is None:
        finite = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels
        ends = (finite.min(), finite.max()) if finite.size else (0, 0)
    black, white = map(float, ends)
    scaled = pixels.astype(np.float32)
    scaled -= black
    scaled *= 255 / ((white - black) or 1)
    return Image.fromarray(np.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled).round().astype(np.uint8))


def is_nearly_blank(image: Image.Image) -> bool:
    """Return whether all but a few of its pixels lie within a tenth of the grey scale."""
    shares = np.cumsum(image.convert("L").histogram()) / (image.width * image.height)
    darkest, brightest = np.searchsorted(shares, [_OUTLYING_SHARE, 1 - _OUTLYING_SHARE])
    return bool(brightest - darkest < _BLANK_SPREAD)
