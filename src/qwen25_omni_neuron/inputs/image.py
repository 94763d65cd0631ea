"""Reads an image as upright RGB pixels."""

import threading
from typing import BinaryIO

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from qwen25_omni_neuron.inputs.messages import Item
from qwen25_omni_neuron.inputs.sizes import Size, check_shape
from qwen25_omni_neuron.inputs.sources import open_file, undecodable

IMAGE_TOKENS = (4, 16384)  # the least and the most that Qwen gives an image

# Pillow reads a file on first use, which breaks if two requests share the image.
_LOADING = threading.Lock()


def read_image(item: Item) -> Image.Image:
    if isinstance(item.source, Image.Image):
        return _decode(item, item.source)
    with open_file(item) as file:
        return _decode(item, file)


def size_of(image: Image.Image) -> Size:
    return Size(image.height, image.width)


def scaled_pixels(image: Image.Image, size: Size) -> Tensor:
    """[3, height, width] uint8."""
    return torch.from_numpy(np.array(image.resize((size.width, size.height)))).permute(2, 0, 1)


def _decode(item: Item, source: Image.Image | BinaryIO) -> Image.Image:
    try:
        if isinstance(source, Image.Image):
            with _LOADING:
                source.load()
        else:
            source = Image.open(source)
        image = _rgb(ImageOps.exif_transpose(source))
    except UnidentifiedImageError as error:
        raise undecodable(item, "it is in no known image format") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise undecodable(item, str(error)) from error
    check_shape(item, size_of(image))
    return image


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white
