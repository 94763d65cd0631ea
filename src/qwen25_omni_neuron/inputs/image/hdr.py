"""Tone-maps HDR pictures, which look grey and washed out if their values are taken as they are."""

import threading
from functools import lru_cache

import av
from av.filter import Graph

HDR_TRANSFERS = (16, 18)  # PQ and HLG, as H.273 numbers them
_TO_SDR = "out_transfer=bt709:out_primaries=bt709:intent=perceptual"
_FILTERING = threading.Lock()


def tone_mapped(frame: av.VideoFrame) -> av.VideoFrame:
    """Returns an HDR frame as ordinary RGB, and any other as it is."""
    if frame.color_trc not in HDR_TRANSFERS:
        return frame
    with _FILTERING:
        graph = _graph(frame.width, frame.height, frame.format.name, frame.color_trc)
        graph.vpush(frame)
        return graph.vpull()


@lru_cache(2)
def _graph(width: int, height: int, pixel_format: str, _transfer: int) -> Graph:
    """A graph takes seconds to make its table of colours, and one phone's videos can share it."""
    graph = Graph()
    source = graph.add("buffer", video_size=f"{width}x{height}", pix_fmt=pixel_format, time_base="1/1000")
    steps = graph.add("scale", _TO_SDR), graph.add("format", "rgb24"), graph.add("buffersink")
    graph.link_nodes(source, *steps).configure()
    return graph
