"""Images with no size of their own are scaled down when the prompt would not fit."""

import pytest
import torch

from qwen25_omni_neuron import InputError
from qwen25_omni_neuron.inputs.messages.defaults import with_defaults
from support.builds import user
from support.media import picture, sound, write_video

PHOTO = {"image": picture(1120, 840)}  # 1,200 tokens


def sizes(counted):
    return [item.tokens for item in counted.items]


def test_photos_share_the_context(standin_folder, make_builder):
    builder = make_builder(standin_folder, max_model_len=2048)
    messages = user(PHOTO, PHOTO, {"image": picture()}, PHOTO, {**PHOTO, "max_pixels": 300 * 784})
    counted, prompt = builder.count(messages), builder.build(messages)
    assert sizes(counted) == [352, 352, 12, 352, 300] and counted.prompt_tokens == len(prompt)
    assert list(prompt.warnings) == counted.warnings and len(prompt.warnings) == 3
    assert "to 616x448 pixels, not 1120x840" in prompt.warnings[0]
    chosen = builder.build(user({**PHOTO, "max_pixels": 384 * 784}))
    assert torch.equal(prompt.spans[0].media.patches, chosen.spans[0].media.patches)
    follow_up = [*messages, {"role": "assistant", "content": "Colours."}, *user("Which?")]
    assert sizes(builder.count(follow_up)) == sizes(counted)


@pytest.mark.parametrize("reply", [None, 50])
def test_only_a_prompt_that_does_not_fit_is_changed(standin_folder, make_builder, reply):
    needed = make_builder(standin_folder).count(user(PHOTO)).prompt_tokens + (reply or 1)
    exact, short = (
        make_builder(standin_folder, max_model_len=length).count(user(PHOTO), max_new_tokens=reply)
        for length in (needed, needed - 1)
    )
    assert sizes(exact) == [1200] and not exact.warnings
    assert short.fits and 600 < sizes(short)[0] < 1200


def test_a_video_beside_photos_keeps_a_share(standin_folder, make_builder, tmp_path):
    video = {"video": write_video(tmp_path / "a.mp4", 30, 2, 448, 336)}
    counted = make_builder(standin_folder, max_model_len=2048).count(user(PHOTO, PHOTO, video))
    assert counted.fits and min(sizes(counted)) > 300


def test_images_stay_whole_where_shrinking_cannot_help(standin_folder, make_builder):
    counted = make_builder(standin_folder, max_model_len=256).count(user(PHOTO, {"audio": sound(12)}))
    assert not counted.fits and sizes(counted) == [1200, 300]


def test_a_min_pixels_is_only_a_floor(standin_folder, make_builder):
    messages = user({**PHOTO, "min_pixels": 3136}, {**PHOTO, "min_pixels": 1200 * 784})
    counted = make_builder(standin_folder, max_model_len=2200).count(messages)
    assert sizes(counted) == [352, 1200] and len(counted.warnings) == 1


def test_a_requests_max_pixels_gives_way_only_as_far_as_an_items_min_pixels(standin_folder, make_builder):
    messages = with_defaults(user({**PHOTO, "min_pixels": 300 * 784}), max_pixels=50 * 784)
    assert sizes(make_builder(standin_folder).count(messages)) == [300]
    with pytest.raises(InputError, match="min_pixels is above max_pixels"):
        with_defaults(messages, min_pixels=5000, max_pixels=4000)
