import gzip
import io
import struct
import zlib

import gdcm
import numpy as np
import pydicom
import pytest
from PIL import ExifTags, Image
from pydicom.uid import JPEGExtended12Bit, RLELossless

from data_builders.images.decoding import BadImage, as_png, as_png_or_jpeg, decode
from tests.images import PATIENT_NAME, dicom, encoded

RAMP = np.array([[0, 1000], [3000, 4000]], dtype=np.uint16)
STRETCHED = [[0, 64], [191, 255]]


def pixels(data):
    return np.asarray(decode(data)).tolist()


def test_sixteen_bits_are_stretched_and_not_clipped():
    assert pixels(encoded(RAMP)) == STRETCHED


def test_a_palette_is_looked_up_and_transparency_is_black():
    image = Image.fromarray(np.array([[0, 1]], dtype=np.uint8)).convert("P")
    image.putpalette([10, 20, 30, 200, 100, 50])
    assert pixels(encoded(image)) == [[[10, 20, 30], [200, 100, 50]]]
    assert pixels(encoded(image, transparency=1)) == [[[10, 20, 30], [0, 0, 0]]]
    assert pixels(encoded(Image.new("LA", (1, 1), (200, 128)))) == [[100]]


def test_exif_turns_the_image_upright_and_is_dropped():
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: PATIENT_NAME})
    lying = np.zeros((16, 32), dtype=np.uint8)
    lying[:, :16] = 255
    stored = as_png_or_jpeg(encoded(lying, "JPEG", exif=exif))
    upright = np.asarray(Image.open(io.BytesIO(stored)))
    assert (upright.shape, upright[4, 8], upright[28, 8]) == ((32, 16), 255, 0)
    assert PATIENT_NAME.encode() not in stored


def _lut():
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [3, 999, 8])
    table.add_new("LUTData", "US", [10, 20, 250])
    return [table]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, STRETCHED),
        ({"kind": "MONOCHROME1"}, [[255, 191], [64, 0]]),
        ({"compress": RLELossless}, STRETCHED),
        # After the rescale: -1000, -500, 500 and 1000, in a window from -1000 to 3000.
        (
            {"RescaleSlope": 0.5, "RescaleIntercept": -1000, "WindowCenter": 1000, "WindowWidth": 4001},
            [[0, 32], [96, 128]],
        ),
        ({"WindowCenter": [1000, 5], "WindowWidth": [10001, 5]}, [[102, 128], [179, 204]]),
        ({"WindowCenter": 0, "WindowWidth": 0, "VOILUTFunction": ""}, STRETCHED),
        ({"VOILUTSequence": _lut()}, [[10, 20], [250, 250]]),
    ],
)
def test_dicom_is_shown_as_its_header_says(settings, expected):
    assert pixels(dicom(RAMP, **settings)) == expected


@pytest.mark.parametrize("syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless"])
def test_compressed_dicom_gives_the_pixels_of_the_plain_file(tmp_path, syntax):
    plain, file = dicom(np.kron(RAMP, np.ones((32, 32), dtype=np.uint16))), tmp_path / "scan.dcm"
    file.write_bytes(plain)
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(file))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(file))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    assert pydicom.dcmread(file).file_meta.TransferSyntaxUID.is_compressed
    assert pixels(file.read_bytes()) == pixels(plain)


def test_colour_dicom_keeps_its_colours():
    assert pixels(dicom(np.array([[[10, 20, 30]] * 2], dtype=np.uint8), "RGB")) == [[[10, 20, 30]] * 2]


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (dicom(np.stack([RAMP] * 3)), "has 3 frames"),
        (encoded(Image.new("L", (2, 2)), save_all=True, append_images=[Image.new("L", (2, 2), 9)]), "has 2 frames"),
        (encoded(np.arange(10_000).reshape(100, 100).astype(np.uint8), "JPEG")[:600], "cannot be decoded"),
        (dicom(RAMP)[:-4], "cannot be decoded"),
        (b"", "is no PNG, JPEG or DICOM image"),
    ],
    ids=["dicom-frames", "png-frames", "cut-jpeg", "cut-dicom", "empty"],
)
def test_what_is_no_single_whole_image_is_refused(data, complaint):
    with pytest.raises(BadImage, match=complaint):
        decode(data)


@pytest.mark.parametrize(("size", "stored"), [((300, 100), (60, 20)), ((30, 40), (30, 40)), ((1000, 1), (60, 1))])
def test_images_shrink_to_the_limit_and_never_grow(size, stored):
    assert decode(as_png(Image.new("L", size), 60)).size == stored


def _item(**values):
    item = pydicom.Dataset()
    item.update(values)
    return [item]


def _lut_of_12_bits_in_16():
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [4096, 0, 16])
    table.add_new("LUTData", "US", [min(4095, round(value * 4095 / 4000)) for value in range(4096)])
    return [table]


def _png_of_16_bit_colour(grey):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    lines = b"".join(b"\0" + line.repeat(3).astype(">u2").tobytes() for line in grey)
    parts = {b"IHDR": struct.pack(">IIBBBBB", 2, 2, 16, 2, 0, 0, 0), b"IDAT": zlib.compress(lines), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in parts.items())


def _tiff_with_thumbnail():
    thumbnail = Image.new("L", (1, 1))
    thumbnail.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    return encoded(np.uint8(STRETCHED), "TIFF", save_all=True, append_images=[thumbnail])


def _enhanced():
    rescale, window = _item(RescaleSlope=2, RescaleIntercept=-4000), _item(WindowCenter=0.5, WindowWidth=8001)
    groups = _item(PixelValueTransformationSequence=rescale, FrameVOILUTSequence=window)
    return dicom(np.uint16([[0, 1000], [3000, 60_000]]), SharedFunctionalGroupsSequence=groups)


def _padded():
    file = pydicom.dcmread(io.BytesIO(dicom(np.int16([[-32768, 0, 1000], [-32768, 3000, 4000]]))))
    file.add_new("PixelPaddingValue", "SS", -32768)
    file.save_as(stream := io.BytesIO())
    return stream.getvalue()


AWKWARD = {
    "padding": _padded,
    "empty rescale": lambda: dicom(RAMP, RescaleSlope=None, RescaleIntercept=None),
    "enhanced window": _enhanced,
    "window below 1": lambda: dicom(RAMP, RescaleSlope=1e-4, RescaleIntercept=0, WindowCenter=0.2, WindowWidth=0.4),
    "table of 12 bits in 16": lambda: dicom(RAMP, VOILUTSequence=_lut_of_12_bits_in_16()),
    "gzip": lambda: gzip.compress(dicom(RAMP)),
    "JPEG 2000": lambda: encoded(np.uint8(STRETCHED), "JPEG2000"),
    "NaN": lambda: encoded(np.float32([[np.nan, 0, 1], [np.inf, 3, 4]]), "TIFF"),
    "16-bit colour": lambda: as_png_or_jpeg(_png_of_16_bit_colour(RAMP)),
    "white is zero": lambda: encoded(65535 - RAMP, "TIFF", tiffinfo={ExifTags.Base.PhotometricInterpretation: 0}),
    "thumbnail": _tiff_with_thumbnail,
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_an_awkward_file_looks_as_the_plain_one_does(kind):
    assert np.asarray(decode(AWKWARD[kind]()).convert("L"))[:, -2:].tolist() == STRETCHED


def test_twelve_bit_jpeg_is_refused_with_the_way_out():
    file = pydicom.dcmread(io.BytesIO(dicom(RAMP, BitsStored=12, HighBit=11)))
    file.file_meta.TransferSyntaxUID = JPEGExtended12Bit
    file.PixelData = pydicom.encaps.encapsulate([encoded(np.uint8(STRETCHED), "JPEG")])
    file["PixelData"].is_undefined_length = True
    file.save_as(stream := io.BytesIO())
    with pytest.raises(BadImage, match="pip install pylibjpeg"):
        decode(stream.getvalue())
