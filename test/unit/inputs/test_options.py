"""Qwen's item options, against the tensors of qwen-omni-utils."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qwen_omni_utils.v2_5 import vision_process as qwen
from transformers import Qwen2VLImageProcessorFast, Qwen2VLVideoProcessor

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.image.sizes import Size
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.video.sampling import Timeline, Video, sample
from support.media import measure, picture, write_video

SIZES = [
    {"min_pixels": 150_000},
    {"min_pixels": 3136, "max_pixels": 12_544},
    {"min_pixels": 50_176, "max_pixels": 50_176},
    {"resized_height": 100, "resized_width": 300},
    {"resized_height": 1, "resized_width": 1, "max_pixels": 50_176},
]
FRAMES = [
    {"nframes": 7},
    {"fps": 0.5, "min_frames": 5},
    {"fps": 30, "max_frames": 9},
    {"video_start": 0.5, "video_end": 2.5},
    {"total_pixels": 60_000},
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return str(write_video(tmp_path_factory.mktemp("options") / "a.mp4", 3.3, 10, 240, 136))


def item(kind, source, options):
    return MediaItem(kind, source, options, "here")


def check_video(reader, source, options):
    frames, fps = qwen.fetch_video({"video": source, **options}, return_video_sample_fps=True)
    expected = Qwen2VLVideoProcessor(do_resize=False)(videos=[frames], return_tensors="pt")
    measured = measure(reader, item("video", source, options))
    assert torch.equal(measured.makers["video"]().patches, expected["pixel_values_videos"].flatten(0, -2))
    assert measured.extent.seconds_per_pair == 2 / fps


@pytest.mark.parametrize("options", [*SIZES, {"max_pixels": 20_000}], ids=str)
def test_image_sizes(reader, options):
    image = qwen.fetch_image({"image": picture(333, 190), **options})
    expected = Qwen2VLImageProcessorFast(do_resize=False)(images=[image], return_tensors="pt")
    made = measure(reader, item("image", picture(333, 190), options)).makers["image"]()
    assert torch.equal(made.patches, expected["pixel_values"])


@pytest.mark.parametrize("options", SIZES + [{"min_pixels": 3136, **each} for each in FRAMES], ids=str)
def test_video_files(reader, path, options):
    check_video(reader, path, options)


@pytest.mark.parametrize("options", SIZES, ids=str)
def test_lists_of_frames(reader, options):
    check_video(reader, [picture(200, 130, seed) for seed in range(3)], options)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(50, 10**5), st.floats(5, 60), st.floats(0, 0.4), st.floats(0.6, 2), st.floats(0.01, 70))
def test_frames_at_every_length(total, rate, start, end, fps):
    options = {"video_start": start * total / rate, "video_end": end * total / rate, "fps": fps}
    frames, sampled_fps = sample(
        item("video", "unread", options), Video(Timeline(total, rate), Size(1, 1), None)
    )
    first, last, length = qwen.calculate_video_frame_range(options, total, rate)
    count = qwen.smart_nframes(options, length, rate)
    assert frames == torch.linspace(first, last, count).round().long().tolist()
    assert sampled_fps == count / length * rate


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(1, 3000), st.floats(1, 200), st.integers(784, 200_000), st.booleans())
def test_max_pixels_holds_and_no_side_vanishes(reader, short, ratio, most, is_video):
    size, capped = Size(short, int(short * ratio)), item("image", None, {"max_pixels": most})
    sizer = reader.sizer
    scaling = (
        sizer.video(capped, size, 4) if is_video else sizer.image(capped, size, reader.features.image_area)
    )
    assert min(scaling.final) >= 28 and math.prod(scaling.final) <= most


@pytest.mark.parametrize(("size", "grid"), [((1, 1), (1, 2, 2)), ((2000, 10), (1, 1, 71))])
def test_the_smallest_and_the_thinnest_image(reader, size, grid):
    assert measure(reader, item("image", picture(*size), {})).extent.grid == grid


def test_a_size_over_the_processors_ceiling_warns(reader, path):
    measured = measure(reader, item("video", path, {"resized_height": 1400, "resized_width": 1400}))
    assert measured.extent.grid[1:] == (27, 27) and "756x756" in measured.warnings[0]


@pytest.mark.parametrize(
    "options",
    [
        {"resized_height": 100},
        {"resized_height": 1, "resized_width": 201},
        {"max_pixels": 256},
        {"min_pixels": 1e12},
        {"min_pixels": 9000, "max_pixels": 8000},
        {"nframes": 4, "fps": 1},
        {"nframes": 36},
        {"min_frames": 8, "max_frames": 4},
        {"video_start": 3.4},
        {"video_start": 2, "video_end": 1},
        {"sample_fps": 1},
    ],
    ids=str,
)
def test_options_that_cannot_be_met(reader, path, options):
    with pytest.raises(InputError, match=r"a\.mp4") as caught:
        measure(reader, item("video", path, options))
    assert caught.value.code == "invalid_message"
