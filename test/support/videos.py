"""Videos in the shapes that phones, editors and screen recorders leave them."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

BITS, BAR = 12, 8


def numbered(number):
    """A frame whose bars spell its number in a way that survives compression and scaling."""
    bars = np.array([255 * (number >> bit & 1) for bit in range(BITS)], np.uint8)
    return Image.fromarray(np.tile(bars.repeat(BAR), (64, 1))).convert("RGB")


def number_of(pixels):
    return sum(int(pixels[0, 32, BAR * bit + BAR // 2] > 127) << bit for bit in range(BITS))


def write_frames(path, images, fps=10, *, ticks=None, codec="libx264", prepare=None, muxing=None, **options):
    """`ticks` are the frames' times, in units of 1 / fps. `prepare` may change the stream."""
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec, rate=fps, options=options)
        for index, image in enumerate(images):
            if index == 0:
                encoder = stream.codec_context
                encoder.width, encoder.height, encoder.pix_fmt = *image.size, "yuv420p"
                if prepare:
                    prepare(stream)
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = ticks[index] if ticks else index, 1 / Fraction(fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_numbered(path, count, fps=10, **options):
    return write_frames(path, map(numbered, range(count)), fps, **options)


def trim(source, path, seconds):
    """Starts later without re-encoding, as an editor does: the packets stay, and an edit list hides them."""
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in old.demux(video=0):
            if packet.size:
                shift = round(seconds / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                new.mux(packet)
    return path
