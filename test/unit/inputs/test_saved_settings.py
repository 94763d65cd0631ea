"""The processor's settings, wherever a checkpoint saved them."""

import json
import shutil

import pytest
import torch

from qwen25_omni_neuron.errors import InputError
from support.builds import user
from support.media import picture

FLAT, NESTED = "preprocessor_config.json", "processor_config.json"
SIZE = {"shortest_edge": 16 * 28**2, "longest_edge": 64 * 28**2}
PIXELS = {"min_pixels": 16 * 28**2, "max_pixels": 64 * 28**2}
QWENS_SIZE = {"shortest_edge": 3136, "longest_edge": 12845056}


@pytest.fixture
def builder_with(standin_folder, make_builder, tmp_path):
    def make(name, contents):
        folder = shutil.copytree(standin_folder, tmp_path / "saved", ignore=shutil.ignore_patterns("model*"))
        (folder / name).write_text(json.dumps(contents))
        return make_builder(folder)

    return make


def image(side):
    return {"type": "image", "image": picture(side, side)}


def video(side):
    return {"type": "video", "video": [picture(side, side)] * 2}


def tokens(builder, *items):
    return [len(span.rows) for span in builder.build(user(*items)).spans]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        (FLAT, PIXELS),
        (FLAT, {"size": SIZE, "min_pixels": None, "max_pixels": None}),
        (FLAT, {"size": PIXELS}),
        (FLAT, {"size": QWENS_SIZE, **PIXELS}),
        (NESTED, {"image_processor": {"size": SIZE}}),
        (NESTED, {"image_processor": PIXELS}),
    ],
)
def test_limits_for_images_apply_to_images_alone(builder_with, name, contents):
    assert tokens(builder_with(name, contents), image(560), image(56), video(560)) == [64, 16, 400]


@pytest.mark.parametrize(("size", "expected"), [(SIZE, [400, 64, 64]), (QWENS_SIZE, [400, 400, 144])])
def test_a_limit_for_videos_applies_where_it_is_below_the_default(builder_with, size, expected):
    builder = builder_with(NESTED, {"video_processor": {"size": size}})
    assert tokens(builder, image(560), video(560), video(56)) == expected


def test_each_processor_has_its_own_normalization(builder_with):
    plain = {"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}
    builder = builder_with(
        NESTED, {"image_processor": plain, "video_processor": plain | {"image_std": [2] * 3}}
    )
    white = torch.full((336, 336, 3), 255, dtype=torch.uint8).numpy()
    spans = builder.build(
        user({"type": "image", "image": white}, {"type": "video", "video": [white] * 2})
    ).spans
    assert [span.media.patches.mean().item() for span in spans] == pytest.approx([1, 0.5])


@pytest.mark.parametrize("saved", [[], {"size": 224}, {"max_pixels": "many"}, {"size": {"longest_edge": -1}}])
def test_limits_that_cannot_be_applied_are_refused(builder_with, saved):
    with pytest.raises(InputError, match=NESTED):
        builder_with(NESTED, {"image_processor": saved})
