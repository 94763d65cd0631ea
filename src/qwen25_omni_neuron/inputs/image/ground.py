"""Flattens a transparent picture onto a background against which it stays visible."""

import numpy as np
from PIL import Image

_SIDE = 512  # a picture is judged at about this size
_PALE, _DARK = 216, 40  # a colour whose channels all lie past these is hard to see on white, or on black
_SHARE = 0.1  # of the outline or the area; a few pale or dark pixels do not count


def flattened(image: Image.Image) -> Image.Image:
    """Returns an RGBA image as RGB."""
    ground = Image.new("RGB", image.size, _ground(image))
    ground.paste(image, mask=image)
    return ground


def _ground(image: Image.Image) -> str:
    """The background colour: white, as in Qwen's utilities, unless the outline would be lost in white."""
    pixels = np.asarray(image.reduce(max(1, max(image.size) // _SIDE)))
    colours, alpha = pixels[..., :3], pixels[..., 3].astype(np.int32)
    around = np.pad(alpha, 1, "edge")
    clearest = np.minimum.reduce([around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]])
    outline = np.maximum(alpha - clearest, 0)
    if outline[colours.min(axis=2) >= _PALE].sum() <= _SHARE * outline.sum():
        return "white"
    dark = colours.max(axis=2) <= _DARK
    has_dark = any(weights[dark].sum() > _SHARE * weights.sum() for weights in (outline, alpha))
    return "gray" if has_dark else "black"
