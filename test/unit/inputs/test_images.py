"""Every form of a picture gives the pixels of its clean form."""

import struct

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from qwen25_omni_neuron.inputs.image.reading import image_warnings, read_image
from support.files import image_bytes, item, refusal
from support.media import picture

pillow_heif.register_heif_opener()  # to write HEIC as phones do, with a box for the rotation

PIXELS = np.array(picture())
GREY = np.array(picture().convert("L"))


def seen(source):
    image = read_image(item("image", source))
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "PPM"])
def test_lossless_formats(format):
    assert np.array_equal(seen(image_bytes(picture(), format)), PIXELS)


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "GIF", "AVIF", "HEIF"])
def test_lossy_formats(format):
    assert np.abs(seen(image_bytes(picture(), format)) - PIXELS).mean() < 8  # another picture differs by 60


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(format, orientation):
    stored = picture()
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    data = image_bytes(stored, format, exif=stored.getexif().tobytes())
    assert np.abs(seen(data) - np.asarray(ImageOps.exif_transpose(stored))).mean() < 8


def test_damaged_exif_does_not_lose_the_photo():
    assert np.array_equal(seen(image_bytes(picture(), "PNG", exif=b"Exif\0\0not a table")), PIXELS)


def test_a_malformed_tag_does_not_lose_the_orientation():
    # Tag 282 is a resolution, but holds text here, so Pillow cannot write this table again.
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert np.array_equal(seen(image_bytes(picture(), "PNG", exif=exif)), np.rot90(PIXELS, -1))


def test_the_callers_image_is_not_turned():
    image = picture()
    image.getexif()[ExifTags.Base.Orientation] = 6
    assert np.array_equal(seen(image), np.rot90(PIXELS, -1))
    assert np.array_equal(image, PIXELS) and image.getexif()[ExifTags.Base.Orientation] == 6


def test_colour_modes():
    assert np.array_equal(seen(image_bytes(picture().convert("CMYK"), "TIFF")), PIXELS)
    assert np.abs(seen(image_bytes(picture().convert("CMYK"), "JPEG")) - PIXELS).mean() < 8
    palette = picture().quantize()
    assert np.array_equal(seen(image_bytes(palette, "PNG")), palette.convert("RGB"))
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    for source in [
        *(image_bytes(deep, format) for format in ("PNG", "TIFF", "PPM")),
        image_bytes(Image.fromarray(GREY), "PNG"),
        image_bytes(Image.fromarray(GREY / np.float32(255)), "TIFF"),
    ]:
        assert np.array_equal(seen(source), np.dstack([GREY] * 3))


def test_transparency_is_laid_on_white():
    for mode, colour, options in [
        ("RGBA", (9, 9, 9, 0), {}),
        ("LA", (9, 0), {}),
        ("P", 0, {"transparency": 0}),
        ("RGB", (9, 9, 9), {"transparency": (9, 9, 9)}),
        ("I;16", 9, {"transparency": 9}),
    ]:
        assert (seen(image_bytes(Image.new(mode, (4, 4), colour), "PNG", **options)) == 255).all(), mode
    assert (seen(Image.new("RGBA", (4, 4), (0, 0, 0, 51))) == 204).all()


def test_arrays_in_any_layout():
    first = PIXELS.transpose(2, 0, 1)
    opaque = np.dstack([PIXELS, np.full_like(GREY, 255)])
    for source in (PIXELS, first, opaque, PIXELS / 255, PIXELS * np.uint16(257), torch.tensor(first) / 255):
        assert np.array_equal(seen(source), PIXELS)
    assert np.array_equal(seen(GREY), np.dstack([GREY] * 3))
    assert np.array_equal(seen(torch.tensor(first[:, :2, :3])), seen(PIXELS[:2, :3]))


@pytest.mark.parametrize("format", ["GIF", "TIFF", "WEBP", "PNG"])
@pytest.mark.parametrize("more", [0, 1])
def test_further_pictures_warn(format, more):
    source = item(
        "image", image_bytes(picture(), format, save_all=True, append_images=[picture(seed=1)] * more)
    )
    image = read_image(source)
    assert np.abs(np.asarray(image).astype(int) - PIXELS).mean() < 8
    assert len(image_warnings(source, image)) == more


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_half_a_file_is_refused(format):
    data = image_bytes(picture(), format)
    for length in (20, len(data) // 2):
        refusal(read_image, item("image", data[:length]))


def test_unusable_images():
    for source, words in [
        (image_bytes(picture(), "EPS"), "JPEG, PNG"),
        (picture(1, 201), "200:1"),
        (np.zeros((9, 9, 9), np.uint8), "shape"),
        (PIXELS.astype(float), "from 0 to 1"),
        (np.full((9, 9), np.nan), "from 0 to 1"),
    ]:
        assert words in refusal(read_image, item("image", source))
