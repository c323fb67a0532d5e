"""Decode the bytes of a PNG, JPEG, DICOM or other image file to the picture that a viewer would show."""

import gzip
import io
import warnings
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from data_builders import limits
from data_builders.images.pixels import BadImage, refuse_frames, refuse_size, scale_to_8_bits

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "JPEG2000")
_TAGS = ExifTags.Base
_DEEP_MODES = ("I", "I;16", "I;16B", "I;16L", "F")
# A DICOM file without its preamble begins with a tag of group 2 or 8.
_BARE_DICOM = (b"\x02\x00", b"\x08\x00")


def decode(data: bytes) -> Image.Image:
    """Return the image upright, in 8-bit grey or RGB, and without any of the file's metadata."""
    return decode_with_ids(data)[0]


def decode_with_ids(data: bytes) -> tuple[Image.Image, tuple[str, ...]]:
    """Return the image as `decode` does, and the ids of its patient and study if it has a DICOM header."""
    try:
        data = _unpacked(data) if data.startswith(b"\x1f\x8b") else data
        # pydicom's warnings quote header values.
        with warnings.catch_warnings(action="ignore"):
            is_dicom = data[128:132] == b"DICM" or data.startswith(_BARE_DICOM)
            image, ids = _dicom(data) if is_dicom else (_decode_with_pillow(data), ())
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"has more pixels than the limit, which is {limits.PIXELS:,} in all") from None
    except Image.UnidentifiedImageError:
        raise BadImage("is no PNG, JPEG or DICOM image, nor TIFF, BMP, GIF, WebP or JPEG 2000") from None
    except Exception as error:  # Decoders raise every kind of exception over a damaged file.
        raise BadImage(f"cannot be decoded: {' '.join(str(error).split())[:200] or type(error).__name__}") from None
    image.info = {}
    return image, ids


def as_png(image: Image.Image, max_size: int | None = None) -> bytes:
    """Encode an image as PNG, shrunk so that its longer side is at most `max_size`. Nothing is enlarged."""
    if max_size and max(image.size) > max_size:
        width, height = (max(1, round(side * max_size / max(image.size))) for side in image.size)
        image = image.resize((width, height), Image.Resampling.LANCZOS)
    stream = io.BytesIO()
    image.save(stream, "PNG", compress_level=1)
    return stream.getvalue()


def as_png_or_jpeg(data: bytes) -> bytes:
    """Return the image as an upright 8-bit PNG or JPEG. Bytes that already are one are returned unchanged."""
    try:
        image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG"))
        turned = "exif" in image.info and image.getexif().get(_TAGS.Orientation, 1) != 1
        plain = image.mode in ("L", "RGB") and not _has_deep_colour(image)
        if plain and not turned and not getattr(image, "is_animated", False):
            return data
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        pass  # `decode` reads more formats, and explains why it cannot read a file.
    return as_png(decode(data))


def _unpacked(data: bytes) -> bytes:
    with gzip.open(io.BytesIO(data)) as stream:
        if len(unpacked := stream.read(limits.DOCUMENT_BYTES + 1)) > limits.DOCUMENT_BYTES:
            raise BadImage(f"unpacks to more than {limits.DOCUMENT_BYTES / 2**30:g} GB, the limit")
    return unpacked


def _dicom(data: bytes) -> tuple[Image.Image, tuple[str, ...]]:
    from data_builders.images import dicom

    return dicom.read(data), dicom.header_ids(data)


def _opened(data: bytes) -> Any:
    """Open the file at its one full picture. A camera's JPEG and a TIFF may hold previews beside it."""
    opened: Any = Image.open(io.BytesIO(data), formats=_FORMATS)
    frames = [0] if opened.format == "MPO" else list(range(getattr(opened, "n_frames", 1)))
    if opened.format == "TIFF":
        pages = enumerate(ImageSequence.Iterator(opened))
        frames = [number for number, page in pages if not page.getexif().get(_TAGS.NewSubfileType, 0) & 1] or frames
        opened.seek(frames[0])
    refuse_frames(len(frames))
    refuse_size(*opened.size)
    return opened


def _has_deep_colour(opened: Any) -> bool:
    return opened.mode == "RGB" and bool(opened.tile) and "RGB;16" in str(opened.tile[0].args)


def _low_bytes(data: bytes) -> Any:
    """Return the bytes of 16-bit colour that Pillow drops, by having it read them in the opposite byte order."""

    def swapped(args: Any) -> Any:
        if not isinstance(args, str):
            return (swapped(args[0]), *args[1:])
        return args[:-1] + ("L" if args.endswith("B") else "B")

    opened = _opened(data)
    opened.tile = [tile._replace(args=swapped(tile.args)) for tile in opened.tile]
    return np.asarray(ImageOps.exif_transpose(opened))


def _decode_with_pillow(data: bytes) -> Image.Image:
    opened = _opened(data)
    deep_colour = _has_deep_colour(opened)
    white_is_zero = opened.format == "TIFF" and opened.getexif().get(_TAGS.PhotometricInterpretation) == 0
    image = ImageOps.exif_transpose(opened)
    if deep_colour:
        return scale_to_8_bits(np.asarray(image).astype(np.uint16) * 256 + _low_bytes(data))
    if image.mode in _DEEP_MODES:  # Pillow inverts only up to 8 bits.
        image = scale_to_8_bits(np.asarray(image))
        return ImageOps.invert(image) if white_is_zero else image
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("L" if grey else "RGB")
