"""Reads an image as upright RGB pixels."""

import struct
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import TiffImageFile
from torch import Tensor

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.image.ground import flattened
from qwen25_omni_neuron.inputs.image.hdr import HEADER_BYTES, profile_in, tone_mapped_image
from qwen25_omni_neuron.inputs.image.sizes import Size, check_shape
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.refusals import past_limit, reason_of, undecodable, unusable
from qwen25_omni_neuron.inputs.sources.opening import check_pixels, open_file

# The formats that are read. Not all of Pillow's are, since for PostScript it would run a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_SEQUENCES = ("PNG", "WEBP", "GIF", "TIFF", "AVIF")  # a phone's JPEG or HEIC has extras that are not pages
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, LookupError, TypeError, struct.error)
_HAS_MORE = "has_more_pictures"

# Pillow reads a file on first use, which breaks if two requests share the image.
_LOADING = threading.Lock()


def read_image(item: MediaItem) -> Image.Image:
    """Decodes an item into a new upright RGB image."""
    source = item.source
    if isinstance(source, np.ndarray | Tensor):
        return _clean(item, _from_array(item, source))
    if isinstance(source, Image.Image):
        with _LOADING:
            return _clean(item, source)
    with open_file(item) as file:
        header = file.read(HEADER_BYTES)
        with _in_pillow(item):
            opened = _open(item, file, header[:16])
            has_more = opened.format in _SEQUENCES and getattr(opened, "is_animated", False)
        opened.info.setdefault("nclx_profile", profile_in(header, opened.format))
        image = _clean(item, opened)
    image.info = {_HAS_MORE: has_more}
    return image


def image_warnings(item: MediaItem, image: Image.Image) -> tuple[str, ...]:
    """Warns if the file held more pictures than the one that `read_image` returned."""
    if not image.info.get(_HAS_MORE):
        return ()
    return (
        f"The {item.name} holds several pictures, and only the first is used. "
        "Give it as a video, or give each page as an image.",
    )


def size_of(image: Image.Image) -> Size:
    """An image's size, height first."""
    return Size(image.height, image.width)


def scaled_pixels(image: Image.Image, size: Size) -> Tensor:
    """Scales an image, and returns it as [3, height, width] uint8."""
    return torch.from_numpy(np.array(image.resize((size.width, size.height)))).permute(2, 0, 1)


@contextmanager
def _in_pillow(item: MediaItem) -> Iterator[None]:
    """Turns errors into `InputError`. Pillow raises many types for damage, so wrap only its calls."""
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise past_limit(item, "has more pixels than Pillow's limit", "Scale it down") from error
    except _DAMAGE as error:
        modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__))
        if not any(name.startswith(("PIL", "pillow_heif")) for name in modules):  # the call itself failed
            raise
        raise undecodable(item, reason_of(error)) from error


def _open(item: MediaItem, file: BinaryIO, start: bytes) -> Image.Image:
    """Opens an image lazily. It avoids `Image.open`, whose global limit refuses a 200-megapixel photo."""
    Image.init()
    readers: list[Callable[..., Image.Image]] = [
        reader
        for reader, accepts in (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN)
        if accepts and accepts(start) is True
    ]
    if start[4:8] == b"ftyp":
        readers.append(_open_heic)
    for reader in readers:
        file.seek(0)
        try:
            return reader(file, "")
        except SyntaxError:  # Pillow's word for "not my format"
            continue
    raise undecodable(item, "it is not a readable JPEG, PNG, WebP, GIF, BMP, TIFF, HEIC, AVIF or PPM")


def _open_heic(file: BinaryIO, _name: str) -> Image.Image:
    from pillow_heif import HeifImageFile  # loads several codecs, which few requests need

    return HeifImageFile(file)


def _from_array(item: MediaItem, source: np.ndarray | Tensor) -> Image.Image:
    if isinstance(source, Tensor):
        array = (source.float() if source.is_floating_point() else source).numpy(force=True)
    else:
        array = source
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and array.shape[0] <= 4 and (array.shape[2] > 4 or isinstance(source, Tensor)):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] > 4 or array.size == 0:
        cure = "Give height by width, with 1 to 4 channels first or last"
        raise unusable(item, f"is an array with the shape {tuple(source.shape)}", cure)
    check_pixels(item, array.shape[1], array.shape[0])
    return Image.fromarray(_eight_bits(item, array[..., 0] if array.shape[2] == 1 else array))


def _eight_bits(item: MediaItem, array: np.ndarray) -> np.ndarray:
    if array.dtype.name in ("uint8", "uint16"):
        return array if array.itemsize == 1 else (array >> 8).astype(np.uint8)
    if array.dtype.kind in "bf" and array.min() > -0.5 / 255 and array.max() < 1 + 0.5 / 255:
        return np.rint(array * np.float32(255)).astype(np.uint8)
    cause = f"has {array.dtype} pixels of an unknown range"
    raise unusable(item, cause, "Give uint8, uint16, or floats from 0 to 1")


def _clean(item: MediaItem, image: Image.Image) -> Image.Image:
    check_pixels(item, *image.size)
    check_shape(item, size_of(image))
    with _in_pillow(item):
        image.load()
    # Pillow would clip the modes I and F to black or white.
    eight_bits = _deep_grey(item, image) if image.mode[0] in "IF" else image
    rgb = tone_mapped_image(_rgb(item, eight_bits), image.info.get("nclx_profile") or {})
    rgb = rgb.copy() if rgb is item.source else rgb  # the caller's image must not change
    with suppress(*_DAMAGE):  # viewers, too, show a photo with damaged EXIF as it is stored
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        rgb.info = {}  # or Pillow would write the other tags again, and fail on a malformed one
        rgb.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(rgb, in_place=True)
    return rgb


def _rgb(item: MediaItem, image: Image.Image) -> Image.Image:
    with _in_pillow(item):
        if not image.has_transparency_data:
            return image if image.mode == "RGB" else image.convert("RGB")
        layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    return flattened(layer)


def _deep_grey(item: MediaItem, image: Image.Image) -> Image.Image:
    values = np.asarray(image)
    if image.mode == "I" and values.min() >= 0 and values.max() < 2**16:
        values = values.astype(np.uint16 if values.max() > 255 or image.format == "PPM" else np.uint8)
    if isinstance(image, TiffImageFile) and image.tag_v2.get(ExifTags.Base.BitsPerSample) == (12,):
        values = values << 4  # Pillow puts them in 16 bits without scaling them
    grey = _eight_bits(item, values)
    if "transparency" in image.info:
        grey = np.dstack([grey, np.uint8(255) * (values != image.info["transparency"])])
    return Image.fromarray(grey)
