"""Recognise copies of one image, by the names that Roboflow gives them and by a perceptual hash."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from data_builders.splits import as_split

_ROBOFLOW_COPY = re.compile(r"\.rf\.[0-9A-Za-z]+\.\w+$")
_HASH_SIDE = 16
_BITS, _MAX_DISTANCE = _HASH_SIDE**2, 32
_PRODUCTS_AT_ONCE = 2**24


def original_name(name: str) -> str:
    """Return the name that all of Roboflow's augmented copies of an image share. Any other name stays as it is."""
    return _ROBOFLOW_COPY.sub("", name)


def original_path(path: Path) -> str:
    """Return the path that Roboflow's copies of an image share in all splits' folders. It is empty for other files."""
    if not _ROBOFLOW_COPY.search(path.name):
        return ""
    return original_name("/".join(part for part in path.parts if not as_split(part)))


def perceptual_hashes(image: Image.Image) -> bytes:
    """Return the hash of the image, and then that of its mirror image."""
    import imagehash

    small = image.convert("L").resize((4 * _HASH_SIDE,) * 2, Image.Resampling.LANCZOS)
    return np.packbits([imagehash.phash(each, _HASH_SIDE).hash for each in (small, ImageOps.mirror(small))]).tobytes()


def _signs(hashes: Iterable[bytes]) -> Any:
    """Return [images, 2, bits] of +1 and -1, so that a matrix product counts the bits in which hashes agree."""
    bits = np.unpackbits(np.frombuffer(b"".join(hashes), np.uint8)).reshape(-1, 2, _BITS)
    return 2 * bits.astype(np.int8) - 1


def near_identical(sought: Collection[bytes], others: Mapping[bytes, str]) -> Iterator[tuple[bytes, str]]:
    """Yield the hashes of each image that has a near copy among the others, with the name of the nearest."""
    ours, theirs = _signs(sought), _signs(others)[:, 0].astype(np.float32).T
    hashes, names, size = list(sought), list(others.values()), max(1, _PRODUCTS_AT_ONCE // len(others))
    for start in range(0, len(ours), size):
        products = ours[start : start + size].reshape(-1, _BITS).astype(np.float32) @ theirs
        for own, agreement in zip(hashes[start:], products.reshape(-1, 2, len(others)).max(1), strict=False):
            if agreement.max() >= _BITS - 2 * _MAX_DISTANCE:
                yield own, names[agreement.argmax()]
