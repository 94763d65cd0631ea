"""A video's sound is heard unless the caller declines it, and a reply says so where it cannot be."""

import re
from dataclasses import replace

import pytest
import torch

from qwen25_omni_neuron.errors import InputError
from support.builds import user
from support.files import ruined
from support.media import write_video


@pytest.fixture(scope="module")
def builder(standin_folder, make_builder):
    return make_builder(standin_folder, max_model_len=512)


@pytest.fixture
def video(tmp_path):
    def make(sound_seconds, seconds=None):
        path = write_video(tmp_path / "a.mp4", seconds or sound_seconds, 1, sound_seconds=sound_seconds)
        return {"video": path.read_bytes(), "max_pixels": 56 * 56}

    return make


@pytest.mark.parametrize("sound_seconds", [None, 2])
@pytest.mark.parametrize("wanted", [None, False, True])
def test_it_is_heard_unless_declined_and_nothing_warns(builder, video, sound_seconds, wanted):
    prompt = builder.build(user(video(sound_seconds, 2)), use_audio_in_video=wanted)
    assert prompt.warnings == ()
    assert bool(prompt.count("audio")) == bool(sound_seconds and wanted is not False)


def test_the_default_gives_the_prompt_of_asking(builder, video):
    default, asked = (builder.build(user(video(2)), use_audio_in_video=each) for each in (None, True))
    assert torch.equal(default.positions, asked.positions)
    assert torch.equal(default.spans[1].media.features, asked.spans[1].media.features)


def test_a_part_after_the_end_of_the_sound_is_a_silent_video(builder, video):
    prompt = builder.build(user(video(1, 8) | {"video_start": 3}))
    assert (prompt.count("audio"), prompt.warnings) == (0, ())


def test_a_build_that_cannot_hear_says_so(standin_folder, make_builder, video):
    prompt = make_builder(standin_folder, hears=False).build(user(video(2)))
    assert prompt.count("audio") == 0 and "no audio component" in prompt.warnings[0]


@pytest.mark.parametrize(
    ("seconds", "heard"),
    [([30], []), ([17], []), ([2, 14], [2]), ([14, 2], [2]), ([2, 30, 4], [2, 4])],
    ids=str,
)
def test_sound_that_does_not_fit_is_left_out_unless_it_was_asked_for(builder, video, seconds, heard):
    messages = user(*map(video, seconds))
    prompt = builder.build(messages, max_new_tokens=128)
    assert [round(len(span.rows) / 25) for span in prompt.spans if span.modality == "audio"] == heard
    assert sum("left out. It does not fit" in each for each in prompt.warnings) == 1
    with pytest.raises(InputError, match="max_model_len"):
        builder.build(messages, max_new_tokens=128, use_audio_in_video=True)


def test_unreadable_sound_does_not_cost_the_pictures_unless_it_was_asked_for(builder, video):
    item = video(2)
    item["video"] = ruined(item["video"], slice(3, None), audio=0)
    prompt = builder.build(user(item))
    assert (
        prompt.count("video") and "left out" in prompt.warnings[0] and "cannot be read" in prompt.warnings[0]
    )
    for messages, wanted in ((user(item), True), (user(item | {"audio_track": 1}), None)):
        with pytest.raises(InputError, match="cannot be decoded"):
            builder.build(messages, use_audio_in_video=wanted)


def test_the_advice_names_the_sound_where_that_takes_the_room(builder, video):
    with pytest.raises(InputError, match="video_end or leave out their sound"):
        builder.build(user(video(30)), use_audio_in_video=True)
    (warning,) = builder.build(user({"video": video(12)["video"]})).warnings
    assert re.search(r"Its sound takes 30\d tokens", warning)


def test_a_silent_video_has_no_track_to_choose(builder, video):
    with pytest.raises(InputError, match="has no audio_track 1"):
        builder.build(user(video(None, 2) | {"audio_track": 1}))


def test_a_count_warns_that_a_build_cannot_hear(builder, video):
    deaf = replace(builder.recipe, hears=False).builder()
    assert "would refuse" in deaf.count(user(video(2)), use_audio_in_video=True).warnings[0]
