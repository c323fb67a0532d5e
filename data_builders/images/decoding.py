"""From the bytes of a PNG, JPEG or DICOM file to the picture that a viewer would show."""

import io
import warnings
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from data_builders import limits

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP")
_DEEP_MODES = ("I", "I;16", "I;16B", "I;16L", "F")
# A DICOM file without its preamble begins with a tag of group 2 or 8.
_BARE_DICOM = (b"\x02\x00", b"\x08\x00")


class BadImage(ValueError):
    """Its message goes on from the file's name."""


def decode(data: bytes) -> Image.Image:
    """Upright, in 8-bit grey or RGB, and with nothing of the file but its pixels."""
    try:
        # pydicom's warnings quote header values.
        with warnings.catch_warnings(action="ignore"):
            image = _dicom(data) if data[128:132] == b"DICM" or data.startswith(_BARE_DICOM) else _ordinary(data)
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"has more pixels than the limit, which is {limits.PIXELS:,} in all") from None
    except Image.UnidentifiedImageError:
        raise BadImage("is no PNG, JPEG or DICOM image") from None
    except Exception as error:  # Decoders raise every kind of exception over a damaged file.
        raise BadImage(f"cannot be decoded: {' '.join(str(error).split())[:200] or type(error).__name__}") from None
    image.info = {}
    return image


def as_png(image: Image.Image, max_size: int | None = None) -> bytes:
    """`max_size` is of the longer side. Nothing is enlarged."""
    if max_size and max(image.size) > max_size:
        width, height = (max(1, round(side * max_size / max(image.size))) for side in image.size)
        image = image.resize((width, height), Image.Resampling.LANCZOS)
    stream = io.BytesIO()
    image.save(stream, "PNG", compress_level=1)
    return stream.getvalue()


def in_plain_form(data: bytes) -> bytes:
    """An upright 8-bit PNG or JPEG: the same bytes, if they are one."""
    try:
        image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG"))
        turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) != 1
        if image.mode in ("L", "RGB") and not turned and not getattr(image, "is_animated", False):
            return data
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        pass  # `decode` reads more, and names what it cannot.
    return as_png(decode(data))


def _refuse_frames(count: int) -> None:
    if count > 1:
        raise BadImage(f"has {count} frames. Save the one to use as a file of its own")


def _refuse_pixels(width: int, height: int) -> None:
    if width * height > limits.PIXELS:
        raise BadImage(f"has {width} x {height} pixels, and the limit is {limits.PIXELS:,} in all")


def _ordinary(data: bytes) -> Image.Image:
    opened = Image.open(io.BytesIO(data), formats=_FORMATS)
    _refuse_pixels(*opened.size)
    if opened.format != "MPO":  # A camera's JPEG, whose second frame is a preview.
        _refuse_frames(getattr(opened, "n_frames", 1))
    image = ImageOps.exif_transpose(opened)
    if image.mode in _DEEP_MODES:
        return _stretched(np.asarray(image))
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("L" if grey else "RGB")


def _stretched(pixels: Any, ends: Any = None) -> Image.Image:
    """`ends` are the values for black and white: by default the least and the greatest."""
    black, white = map(float, (pixels.min(), pixels.max()) if ends is None else ends)
    scaled = pixels.astype(np.float32)
    scaled -= black
    scaled *= 255 / ((white - black) or 1)
    return Image.fromarray(scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8))


def _dicom(data: bytes) -> Image.Image:
    import pydicom
    from pydicom import pixels as dicom
    from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

    file = pydicom.dcmread(io.BytesIO(data), force=True)
    if "PixelData" not in file:
        raise BadImage("is a DICOM file without an image, or is cut short")
    _refuse_frames(int(file.get("NumberOfFrames") or 1))
    _refuse_pixels(file.Columns, file.Rows)
    if "TransferSyntaxUID" not in file.file_meta:
        implicit = file.original_encoding[0]
        file.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
    pixels, kind = file.pixel_array, file.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        pixels = dicom.apply_color_lut(pixels, file)
        return _stretched(pixels[..., :3], (0, 255 if pixels.max() < 256 else 65535))
    if file.SamplesPerPixel > 1:
        return _stretched(pixels, (0, 2**file.BitsStored - 1))
    pixels = dicom.apply_modality_lut(pixels, file)
    ends: Any = None
    if file.get("VOILUTSequence"):
        pixels = dicom.apply_voi(pixels.astype(np.int32), file)
        ends = (0, 2 ** file.VOILUTSequence[0].LUTDescriptor[2] - 1)
    elif file.get("WindowCenter") is not None and np.ravel(file.get("WindowWidth") or 0)[0] > 0:
        file.VOILUTFunction = file.get("VOILUTFunction") or "LINEAR"
        pixels, ends = (dicom.apply_windowing(values, file) for values in (pixels, np.array([-1e12, 1e12])))
    image = _stretched(pixels, ends)
    return ImageOps.invert(image) if kind == "MONOCHROME1" else image
