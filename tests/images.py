"""Small image files, and reading built ones back."""

import io
import json

import numpy as np
import pyarrow.parquet as pq
import pydicom
from PIL import Image
from pydicom.uid import SecondaryCaptureImageStorage, generate_uid

PATIENT_NAME = "Private^Name"


def encoded(image, kind="PNG", **options):
    stream = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(stream, kind, **options)
    return stream.getvalue()


def dicom(pixels, kind="MONOCHROME2", compress=None, **tags):
    file, stream = pydicom.Dataset(), io.BytesIO()
    file.SOPClassUID, file.SOPInstanceUID, file.PatientName = SecondaryCaptureImageStorage, generate_uid(), PATIENT_NAME
    file.set_pixel_data(pixels, kind, 8 * pixels.itemsize)
    for name, value in tags.items():
        setattr(file, name, value)
    if compress:
        file.compress(compress)
    file.save_as(stream, enforce_file_format=True)
    return stream.getvalue()


def put(path, content=None, size=(100, 50)):
    """By default an image unlike that of any other name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(list(path.name.encode())).integers(0, 256, size[::-1], dtype=np.uint8)
    made = dicom(pixels) if path.suffix == ".dicom" else encoded(pixels, "JPEG" if path.suffix == ".jpg" else "PNG")
    path.write_bytes(made if content is None else content.encode() if isinstance(content, str) else content)
    return path


def rows(folder, *names):
    files = [folder / f"{name}.parquet" for name in names or ("train", "val", "test")]
    return [row for file in files if file.exists() for row in pq.read_table(file).to_pylist()]


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())
