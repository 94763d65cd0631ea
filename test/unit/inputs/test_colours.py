"""What is transparent or HDR reaches the model as a person would see it."""

import io

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageDraw

from qwen25_omni_neuron.inputs.image.reading import read_image
from qwen25_omni_neuron.inputs.video.reading import open_video
from support.files import image_bytes, item

ORANGE = np.array([0.8, 0.3, 0.05])  # light, in BT.709, where 1 is the white of paper


def logo(*colours, outline=None, scale=1):
    """Squares on a clear ground, whose hidden colour is white."""
    image = Image.new("RGBA", (96, 32), (255, 255, 255, 0))
    for index, colour in enumerate(colours):
        ImageDraw.Draw(image).rectangle((32 * index + 8, 8, 32 * index + 24, 24), colour, outline)
    return image.resize((96 * scale, 32 * scale), Image.Resampling.NEAREST)


def first_frame(data):
    return next(open_video(item("video", data)).read([0])).permute(1, 2, 0).numpy()


@pytest.mark.parametrize("scale", [1, 16])
@pytest.mark.parametrize(
    ("colours", "outline", "ground"),
    [
        (["white"], None, 0),
        (["#fffd"], None, 0),
        (["red", "blue", "white"], None, 0),
        (["white", "black"], None, 128),
        (["white"], "black", 255),
        (["black", "yellow"], None, 255),
    ],
    ids=str,
)
def test_the_ground_is_white_unless_the_picture_would_vanish(colours, outline, ground, scale):
    pixels = np.asarray(read_image(item("image", image_bytes(logo(*colours, outline=outline, scale=scale)))))
    assert pixels[0, 0].tolist() == [ground] * 3


@pytest.mark.parametrize(("mode", "format"), [("LA", "PNG"), ("P", "PNG"), ("RGBA", "GIF"), ("RGBA", "WEBP")])
def test_a_white_logo_shows_in_every_form(mode, format):
    pixels = np.asarray(read_image(item("image", image_bytes(logo("white").convert(mode), format))))
    assert pixels[0, 0].max() < 5 and pixels[16, 16].min() > 250


def test_a_white_logo_shows_in_a_video():
    with av.open(file := io.BytesIO(), "w", "mov") as container:
        stream = container.add_stream("qtrle", rate=5, width=96, height=32, pix_fmt="argb")
        container.mux(
            stream.encode(av.VideoFrame.from_ndarray(np.asarray(logo("white")), "rgba")) + stream.encode()
        )
    pixels = first_frame(file.getvalue())
    assert (pixels[0, 0].max(), pixels[16, 16].min()) == (0, 255)


def hlg_picture():
    """Orange beside a ramp of greys up to the peak, as BT.2100 codes them."""
    to_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    light = 0.265 * to_2020 @ ORANGE  # paper is at 75% of the signal
    log = 0.17883277 * np.log(np.maximum(12 * light - 0.28466892, 1e-9)) + 0.55991073
    signal = np.empty((64, 128, 3))
    signal[:, :64] = np.where(light < 1 / 12, np.sqrt(3 * light), log)
    signal[:, 64:] = np.repeat([0.25, 0.5, 0.75, 1], 16)[:, None]
    return np.rint(255 * signal).astype(np.uint8)


def hlg_video():
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        stream = container.add_stream("ffv1", rate=5, width=128, height=64, pix_fmt="gbrp10le")
        frame = av.VideoFrame.from_ndarray(hlg_picture(), "rgb24").reformat(format="gbrp10le")
        for each in (stream.codec_context, frame):
            each.color_trc, each.color_primaries = 18, 9
        container.mux(stream.encode(frame) + stream.encode())
    return first_frame(file.getvalue())


def hlg_photo():
    heif = pillow_heif.from_pillow(Image.fromarray(hlg_picture()))
    heif.save(file := io.BytesIO(), quality=-1, transfer_characteristics=18, color_primaries=9)
    return np.asarray(read_image(item("image", file.getvalue())))


def hlg_png():
    encoder, frame = av.CodecContext.create("png", "w"), av.VideoFrame.from_ndarray(hlg_picture(), "rgb24")
    encoder.width, encoder.height, encoder.pix_fmt = 128, 64, "rgb24"
    for each in (encoder, frame):
        each.color_trc, each.color_primaries = 18, 9
    (packet,) = encoder.encode(frame) + encoder.encode()
    return np.asarray(read_image(item("image", bytes(packet))))


def hlg_avif():
    srgb = image_bytes(Image.fromarray(hlg_picture()), "AVIF", quality=100)
    return np.asarray(read_image(item("image", srgb.replace(b"nclx\0\x01\0\x0d", b"nclx\0\x09\0\x12"))))


@pytest.mark.parametrize(
    "read",
    [hlg_video, *(pytest.param(each, marks=pytest.mark.slow) for each in (hlg_photo, hlg_png, hlg_avif))],
)
def test_hdr_keeps_its_colour_and_its_highlights(read):
    def error(pixels):
        colour, expected = pixels[32, 32].astype(float), ORANGE ** (1 / 2.4)
        return abs(colour / colour.max() - expected / expected.max()).max()

    pixels = read()
    assert error(pixels) < error(hlg_picture()) / 2
    assert (np.diff(pixels[32, 72::16, 1].astype(int)) > 20).all()
