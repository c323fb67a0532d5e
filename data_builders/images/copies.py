"""Recognise copies of one image, by the names that Roboflow gives them and by a perceptual hash."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

_ROBOFLOW_COPY = re.compile(r"\.rf\.[0-9A-Za-z]+\.\w+$")
_HASH_SIDE = 16
_BITS, _MAX_DISTANCE = _HASH_SIDE**2, 32
_PRODUCTS_AT_ONCE = 2**24


def original_name(name: str) -> str:
    """Return the name that all of Roboflow's augmented copies of an image share. Any other name stays as it is."""
    return _ROBOFLOW_COPY.sub("", name)


def notes_on_split_copies(placed: Iterable[tuple[str, str]]) -> list[str]:
    """Take each image's name and its stated split, and return a note if copies of one image are in several."""
    splits = defaultdict(set)
    for name, split in placed:
        if original_name(name) != name:
            splits[original_name(name)].add(split)
    crossing = [name for name, own in splits.items() if len(own) > 1]
    return [
        f"The input's own splits part copies of {len(crossing)} image(s), such as {name}. They are kept, and can "
        "flatter a held-out score."
        for name in crossing[:1]
    ]


def perceptual_hashes(image: Image.Image) -> bytes:
    """Return the hash of the image, and then that of its mirror image."""
    import imagehash

    small = image.convert("L").resize((4 * _HASH_SIDE,) * 2, Image.Resampling.LANCZOS)
    return np.packbits([imagehash.phash(each, _HASH_SIDE).hash for each in (small, ImageOps.mirror(small))]).tobytes()


def _signs(hashes: Iterable[bytes]) -> Any:
    """Return [images, 2, bits] of +1 and -1, so that a matrix product counts the bits in which hashes agree."""
    bits = np.unpackbits(np.frombuffer(b"".join(hashes), np.uint8)).reshape(-1, 2, _BITS)
    return 2 * bits.astype(np.int8) - 1


def near_identical(held_out: Mapping[bytes, str], others: Mapping[bytes, str]) -> Iterator[tuple[str, str]]:
    """Yield each held-out image that has a near copy among the others, with the nearest. Both map hashes to names."""
    ours, theirs = _signs(held_out), _signs(others)[:, 0].astype(np.float32).T
    names, other_names, size = list(held_out.values()), list(others.values()), max(1, _PRODUCTS_AT_ONCE // len(others))
    for start in range(0, len(ours), size):
        products = ours[start : start + size].reshape(-1, _BITS).astype(np.float32) @ theirs
        for name, agreement in zip(names[start:], products.reshape(-1, 2, len(others)).max(1), strict=False):
            if agreement.max() >= _BITS - 2 * _MAX_DISTANCE:
                yield name, other_names[agreement.argmax()]
