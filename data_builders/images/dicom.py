"""Decode a DICOM file to the picture that a viewer would show."""

import io
from typing import Any

import numpy as np
import pydicom
from PIL import Image, ImageOps
from pydicom import pixels as processing
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian, JPEGExtended12Bit

from data_builders.images.pixels import BadImage, refuse_frames, refuse_size, scale_to_8_bits

_DISPLAY = ("RescaleSlope", "RescaleIntercept", "WindowCenter", "WindowWidth", "VOILUTFunction", "VOILUTSequence")
_NARROW_WINDOW = 16


def read(data: bytes) -> Image.Image:
    file = pydicom.dcmread(io.BytesIO(data), force=True)
    if str(file.get("BurnedInAnnotation") or "").strip().upper() in ("YES", "Y", "TRUE"):
        raise BadImage(
            "has text in its pixels that can identify the patient (BurnedInAnnotation is YES). Black the text out, "
            "as a DICOM de-identification tool does, and set that tag to NO"
        )
    pixels, kind = _pixels(file), file.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        pixels = processing.apply_color_lut(pixels, file)
        return scale_to_8_bits(pixels[..., :3], (0, 255 if pixels.max() < 256 else 65535))
    if file.SamplesPerPixel > 1:
        return scale_to_8_bits(pixels, (0, 2**file.BitsStored - 1))
    _gather_display_settings(file)
    image = scale_to_8_bits(*_grey_levels(file, pixels))
    return ImageOps.invert(image) if kind == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE" else image


def header_ids(data: bytes) -> tuple[str, ...]:
    names = ["PatientID", "StudyInstanceUID"]
    file = pydicom.dcmread(io.BytesIO(data), force=True, stop_before_pixels=True)
    return tuple(value for name in names if (value := str(file.get(name) or "").strip()))


def _pixels(file: pydicom.Dataset) -> Any:
    if not any(f"{kind}PixelData" in file for kind in ("", "Float", "DoubleFloat")):
        raise BadImage("is a DICOM file without an image, or is cut short")
    refuse_frames(int(file.get("NumberOfFrames") or 1))
    refuse_size(file.Columns, file.Rows)
    if "TransferSyntaxUID" not in file.file_meta:
        implicit = file.original_encoding[0]
        file.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
    try:
        return file.pixel_array
    except RuntimeError:
        if file.file_meta.TransferSyntaxUID != JPEGExtended12Bit or "pylibjpeg" in (
            processing.get_decoder(JPEGExtended12Bit).available_plugins
        ):
            raise
        raise BadImage(
            "is 12-bit JPEG, whose decoder is under the GPL and so is not installed with MedRL. "
            "Run `pip install pylibjpeg pylibjpeg-libjpeg`"
        ) from None


def _gather_display_settings(file: pydicom.Dataset) -> None:
    """Move an enhanced file's rescale and window to the top level, where pydicom looks, and drop empty ones."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in (file.get(groups) or [])[:1]:
            for part in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in (group.get(part) or [])[:1]:
                    file.update({item[name].tag: item[name] for name in _DISPLAY if name in item})
    for name in _DISPLAY:
        if name in file and file[name].is_empty:
            del file[name]
    if "RescaleSlope" in file or "RescaleIntercept" in file:
        file.RescaleSlope, file.RescaleIntercept = file.get("RescaleSlope") or 1, file.get("RescaleIntercept") or 0


def _grey_levels(file: pydicom.Dataset, stored: Any) -> tuple[Any, Any]:
    """Return the values to show, and those of black and white, or None to take the least and the greatest."""
    pixels = processing.apply_modality_lut(stored, file)
    if "VOILUTSequence" in file:
        entries, first, _ = file.VOILUTSequence[0].LUTDescriptor
        table = processing.apply_voi(first + np.arange(entries or 2**16), file)
        # Some tables declare 16 bits and use 12.
        return processing.apply_voi(pixels.astype(np.int32), file), (0, 2 ** max(8, int(table.max()).bit_length()) - 1)
    if "WindowCenter" in file and (width := np.ravel(file.get("WindowWidth") or 0)[0]) > 0:
        # LINEAR is meant for whole numbers: it takes 1 off the width.
        fine = width < 1 or (width < _NARROW_WINDOW and (pixels % 1).any())
        if file.get("VOILUTFunction", "LINEAR") == "LINEAR" and fine:
            file.VOILUTFunction = "LINEAR_EXACT"
        return processing.apply_windowing(pixels, file), processing.apply_windowing(np.array([-1e12, 1e12]), file)
    if (padding := file.get("PixelPaddingValue")) is not None:
        low, high = sorted((padding, file.get("PixelPaddingRangeLimit", padding)))
        if (inside := pixels[(stored < low) | (stored > high)]).size:
            return pixels, (inside.min(), inside.max())
    return pixels, None
