"""Prompts against qwen-omni-utils, then transformers' processor, then the model's `get_rope_index`."""

import json

import av
import librosa
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from qwen_omni_utils import process_audio_info, process_vision_info
from transformers import Qwen2_5OmniConfig, Qwen2_5OmniProcessor
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import (
    Qwen2_5OmniPreTrainedModelForConditionalGeneration as Positioner,
)

from qwen25_omni_neuron.inputs.messages.parsing import parse_messages
from qwen25_omni_neuron.inputs.prompt.layout import Extent
from support.media import picture, sound, write_picture, write_video, write_wav

pytestmark = pytest.mark.filterwarnings("ignore:.*video decoding and encoding", "ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def builder(either_folder, make_builder):
    return make_builder(either_folder)


@pytest.fixture(scope="module")
def processor(either_folder):
    return Qwen2_5OmniProcessor.from_pretrained(either_folder)


@pytest.fixture(scope="module")
def model(either_folder):
    config = Qwen2_5OmniConfig(**json.loads((either_folder / "config.json").read_text())).thinker_config
    model = Positioner(config)
    model.spatial_merge_size = config.vision_config.spatial_merge_size
    return model


def user(*items):
    return [{"role": "user", "content": list(items)}]


def item(kind, source, **options):
    return {"type": kind, kind: source if isinstance(source, list | np.ndarray) else str(source), **options}


def sound_track(path):
    """The utilities get these 16-bit samples from an ffmpeg program, which we lack."""
    with av.open(path) as container:
        rate = container.streams.audio[0].rate
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    return librosa.resample(np.rint(samples * 32768) / 32768, orig_sr=rate, target_sr=16000)


@pytest.fixture
def compare(builder, processor, model):
    def check(messages, with_sound=False):
        images, videos, sampling = process_vision_info(messages, return_video_kwargs=True)
        clips = []
        for part in [
            part for each in messages if isinstance(each["content"], list) for part in each["content"]
        ]:
            if part["type"] == "audio":
                clips += process_audio_info(user(part), False)
            elif part["type"] == "video" and with_sound:
                clips.append(sound_track(part["video"]))
        expected = processor(
            text=processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False),
            images=images,
            videos=videos,
            audio=clips or None,
            fps=(sampling["fps"] or [2.0])[0],
            use_audio_in_video=with_sound,
            return_tensors="pt",
        )
        frames = expected["feature_attention_mask"].sum(1) if clips else None
        positions, _ = model.get_rope_index(
            expected["input_ids"],
            expected.get("image_grid_thw"),
            expected.get("video_grid_thw"),
            expected["attention_mask"],
            with_sound,
            frames,
            expected.get("video_second_per_grid"),
        )

        prompt = builder.build(messages, use_audio_in_video=with_sound)
        assert torch.equal(prompt.token_ids, expected["input_ids"][0])
        assert torch.equal(prompt.positions, positions[:, 0])
        for kind, key in [
            ("image", "pixel_values"),
            ("video", "pixel_values_videos"),
            ("audio", "input_features"),
        ]:
            spans = [span for span in prompt.spans if span.modality == kind]
            rows = torch.where(prompt.token_ids == getattr(model.config, f"{kind}_token_index"))[0]
            assert [row for span in spans for row in span.rows.tolist()] == rows.tolist()
            if spans and kind == "audio":
                for span, mel, length in zip(spans, expected[key], frames, strict=True):
                    torch.testing.assert_close(span.media.features, mel[:, :length].T, rtol=0, atol=1e-5)
                    assert len(span.rows) == (length + 1) // 4
            elif spans:
                assert [list(span.media.grid) for span in spans] == expected[f"{kind}_grid_thw"].tolist()
                assert torch.equal(torch.cat([span.media.patches for span in spans]), expected[key])
                assert all(4 * len(span.rows) == len(span.media.patches) for span in spans)

    return check


def test_many_turns_of_text(compare):
    compare(
        [
            {"role": "system", "content": [item("text", "Be brief.")]},
            {
                "role": "user",
                "content": "\n\n Is 1 < 2? <b>你好</b> e\u0301 🦆 <tool_call> <|not_a_marker|>  ",
            },
            {"role": "assistant", "content": ""},
            *user(item("text", "some"), item("text", "thing")),
        ]
    )


@pytest.mark.parametrize("size", [(1, 1), (10, 300), (333, 190), (70, 42)])
def test_images(compare, tmp_path, size):
    clear = picture(90, 130).convert("RGBA")
    clear.putalpha(picture(90, 130, seed=1).convert("L"))
    path = write_picture(tmp_path / "a.jpg", *size)
    compare(user(item("image", path), item("text", "and"), {"type": "image", "image": clear}))


@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (8000, 1), (44100, 2), (48000, 6)])
def test_audio(compare, tmp_path, rate, channels):
    path = write_wav(tmp_path / "a.wav", 2.317, rate, channels)
    compare(user(item("audio", path), item("audio", sound(321 / 16000))))


@pytest.mark.parametrize(
    ("seconds", "size", "options"),
    [
        (3.3, (96, 64), {}),
        (0.3, (64, 96), {}),
        (0.4, (1280, 720), {}),
        (3, (96, 64), {"fps": 5, "max_frames": 7}),
        (3, (96, 64), {"nframes": 6, "video_start": 0.5, "video_end": 2.5, "min_pixels": 150_000}),
    ],
)
def test_video(compare, tmp_path, seconds, size, options):
    compare(user(item("video", write_video(tmp_path / "a.mp4", seconds, 10, *size), **options)))


def test_a_list_of_frames(compare):
    compare(user(item("video", [picture(200, 130, seed) for seed in range(3)], sample_fps=0.7)))


@pytest.mark.parametrize(("sound_seconds", "rate"), [(2.2, 16000), (6.1, 44100)])
def test_all_together(compare, tmp_path, sound_seconds, rate):
    video = write_video(tmp_path / "a.mp4", 4.3, sound_seconds=sound_seconds, rate=rate)
    image = write_picture(tmp_path / "a.png")
    items = [item("audio", sound(0.5)), item("video", video), item("image", image), item("audio", sound(1.1))]
    compare(user(*items, item("text", "What happens?")), with_sound=True)


SIDES = st.integers(1, 7)
TOKENS = st.integers(1, 260)
SECONDS = st.one_of(st.floats(0.05, 9), st.builds(lambda a, b: 2 / (a / b), SIDES, SIDES))
EXTENTS = st.one_of(
    st.builds(Extent, st.just("image"), st.tuples(st.just(1), SIDES, SIDES)),
    st.builds(Extent, st.just("audio"), sound_tokens=TOKENS),
    st.builds(Extent, st.just("video"), st.tuples(st.integers(1, 12), SIDES, SIDES), SECONDS, TOKENS),
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(EXTENTS, min_size=1, max_size=4), st.booleans())
@example([Extent("image", (1, 2, 5))], False)  # height and width differ
@example([Extent("video", (3, 2, 3), 7.0, 260)], True)  # frames further apart than chunks
@example([Extent("video", (4, 2, 3), 1.0, 55)], True)  # the sound ends first, and positions go back
@example([Extent("video", (3, 2, 3), 2 - 1e-9, 120)], True)  # float32 and float64 choose different chunks
def test_layout_at_every_size(builder, processor, model, extents, with_sound):
    if not with_sound:
        extents = [Extent("video", e.grid, e.seconds_per_pair) if e.interleaved else e for e in extents]
    messages = user(*(item(extent.modality, "unread") for extent in extents), item("text", "Well?"))
    images, videos = (
        torch.tensor([e.grid for e in extents if e.modality == kind]).long().view(-1, 3)
        * torch.tensor([1, 2, 2])
        for kind in ("image", "video")
    )
    sounds = [extent.sound_tokens for extent in extents if extent.sound_tokens]
    seconds = [extent.seconds_per_pair for extent in extents if extent.modality == "video"]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    text = processor.replace_multimodal_special_tokens(
        [text], iter(sounds), iter(images), iter(videos), iter(seconds), with_sound, 25, 2.0
    )
    ids = processor.tokenizer(text, return_tensors="pt")["input_ids"]
    expected, _ = model.get_rope_index(
        ids, images, videos, torch.ones_like(ids), with_sound, 4 * torch.tensor(sounds), torch.tensor(seconds)
    )

    template_ids = builder._template.encode(parse_messages(messages))
    token_ids, positions = builder._layout.expand(template_ids, extents)
    assert torch.equal(token_ids, ids[0])
    assert torch.equal(positions, expected[:, 0])
    assert len(token_ids) == len(template_ids) + sum(extent.tokens - 1 for extent in extents)
