"""Tone-maps HDR pictures, which look grey and washed out if their values are taken as they are."""

import struct
import threading
from functools import lru_cache

import av
from av.filter import Graph
from PIL import Image

HEADER_BYTES = 2**16
_HDR_TRANSFERS = (16, 18)  # PQ and HLG, as H.273 numbers them
_TO_SDR = "out_transfer=bt709:out_primaries=bt709:intent=perceptual"
_FILTERING = threading.Lock()


def tone_mapped(frame: av.VideoFrame) -> av.VideoFrame:
    """Returns an HDR frame as ordinary RGB, and any other as it is."""
    if frame.color_trc not in _HDR_TRANSFERS:
        return frame
    with _FILTERING:
        graph = _graph(frame.width, frame.height, frame.format.name, frame.color_trc)
        graph.vpush(frame)
        return graph.vpull()


def tone_mapped_image(image: Image.Image, profile: dict[str, int]) -> Image.Image:
    """Tone-maps an RGB image if `profile`, in the form of pillow-heif's `nclx_profile`, says it is HDR."""
    if profile.get("transfer_characteristics") not in _HDR_TRANSFERS:
        return image
    frame = av.VideoFrame.from_image(image)
    frame.color_trc, frame.color_primaries = profile["transfer_characteristics"], profile["color_primaries"]
    return tone_mapped(frame).to_image()


def profile_in(header: bytes, image_format: str | None) -> dict[str, int]:
    """Finds the colour profile in the first bytes of a PNG or an AVIF, where Pillow passes over it."""
    codes: tuple[int, ...] = ()
    if image_format == "PNG":
        codes = tuple(header.partition(b"IDAT")[0].partition(b"\0\0\0\4cICP")[2][:2])
    elif image_format == "AVIF":  # the first profile is the picture's, and a later one a gain map's
        kind, *numbers = struct.unpack("!4sHH", header.partition(b"colr")[2][:8].ljust(8))
        codes = tuple(numbers) if kind == b"nclx" else ()
    return dict(zip(("color_primaries", "transfer_characteristics"), codes, strict=False))


@lru_cache(2)
def _graph(width: int, height: int, pixel_format: str, _transfer: int) -> Graph:
    """Builds FFmpeg's tone-mapping filter graph. It is cached, because its colour table takes seconds."""
    graph = Graph()
    source = graph.add("buffer", video_size=f"{width}x{height}", pix_fmt=pixel_format, time_base="1/1000")
    steps = graph.add("scale", _TO_SDR), graph.add("format", "rgb24"), graph.add("buffersink")
    graph.link_nodes(source, *steps).configure()
    return graph
