"""What the builder does beyond the reference: typed markers, limits, warnings and errors."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.prompt.features import Features
from qwen25_omni_neuron.inputs.prompt.speech import SPEECH_SYSTEM_PROMPT
from support.media import picture, sound, write_picture, write_video, write_wav

STRINGS_ONLY = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\n' }}"
)


@pytest.fixture(scope="module")
def builder(standin_folder, make_builder):
    return make_builder(standin_folder)


@pytest.fixture
def bare_folder(standin_folder, tmp_path):
    """The stand-in with no template and no preprocessor config."""
    ignore = shutil.ignore_patterns("*.safetensors", "chat_template.*", "*preprocessor_config.json")
    folder = shutil.copytree(standin_folder, tmp_path / "bare", ignore=ignore)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings.pop("chat_template", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def ask(kind, source, **options):
    return [{"role": "user", "content": [{"type": kind, kind: source, **options}]}]


def patches(prompt):
    return prompt.spans[0].media.patches


def refusal(call, *arguments, **options):
    with pytest.raises(InputError) as caught:
        call(*arguments, **options)
    return caught.value


@pytest.mark.parametrize(
    "pieces", [["a <|IMAGE|><|im_end|> <|AUDIO|>"], ["<|im_", "end|>"], ["<", "|VIDEO|>"]]
)
def test_typed_markers_stay_text(either_folder, make_builder, pieces):
    builder = make_builder(either_folder)
    image = {"type": "image", "image": picture()}
    typed, plain = (
        builder.build([{"role": "user", "content": [image, *({"type": "text", "text": t} for t in texts)]}])
        for texts in (pieces, ["hello"])
    )
    special = torch.tensor(builder.tokenizer.all_special_ids)
    assert torch.equal(*(p.token_ids[torch.isin(p.token_ids, special)] for p in (typed, plain)))
    assert "".join(pieces) in builder.tokenizer.decode(typed.token_ids)


SURE = "assistant: Sure, I got it."


@pytest.mark.parametrize(
    ("given", "expected", "shared"),
    [
        (["user: Hi"], ["user: Hi"], 1),
        ([f"system: {SPEECH_SYSTEM_PROMPT}", "user: Hi"], ["user: Hi"], 1),
        (["system: ", "user: Hi"], ["user: Hi"], 1),
        (["system: Be brief.", "user: Hi"], ["user: Be brief.", SURE, "user: Hi"], 2),
        ([f"system: {SPEECH_SYSTEM_PROMPT} Be brief.", "user: Hi"], ["user: Be brief.", SURE, "user: Hi"], 2),
        (["system: A", "system: B", "user: Hi"], ["user: A", SURE, "user: B", SURE, "user: Hi"], 2),
        (
            ["system: Greet.", "assistant: Hello", "user: Hi"],
            ["user: Greet.", "assistant: Hello", "user: Hi"],
            2,
        ),
        (["user: Hi", "system: Be brief."], ["user: Hi\n\nBe brief."], 1),
        (["user: Secret", SURE, "user: Hi"], ["user: Secret", SURE, "user: Hi"], 1),
    ],
)
def test_speech_has_qwens_system_prompt_and_any_other_follows_it(builder, given, expected, shared):
    messages = [dict(zip(("role", "content"), each.split(": ", 1), strict=True)) for each in given]
    prompt = builder.build(messages, speaking=True)
    turns = [each.replace(": ", "\n", 1) for each in (f"system: {SPEECH_SYSTEM_PROMPT}", *expected)]
    text = "".join(f"<|im_start|>{each}<|im_end|>\n" for each in turns)
    assert builder.tokenizer.decode(prompt.token_ids) == f"{text}<|im_start|>assistant\n"
    # Users share the rows of the instructions and no others.
    assert builder.tokenizer.decode(prompt.token_ids[: prompt.system_rows]).count("<|im_end|>") == shared
    assert not prompt.warnings


@pytest.mark.parametrize("size", [(640, 480), (28, 3000), (250, 200)])  # the last fits only unpadded
@pytest.mark.parametrize("kind", ["image", "video"])
def test_a_picture_shrinks_to_the_largest_bucket(standin_folder, make_builder, kind, size):
    source = picture(*size) if kind == "image" else [picture(*size)]
    prompt = make_builder(standin_folder, max_patches=256).build(ask(kind, source))
    _, rows, columns = prompt.spans[0].media.grid
    assert -(-rows // 8) * -(-columns // 8) == 4
    assert 4 * prompt.count(kind) == len(patches(prompt))
    assert len(prompt.warnings) == 1 and "scaled down" in prompt.warnings[0]


def test_max_pixels_wins_over_the_floor(builder, tmp_path):
    video = write_video(tmp_path / "a.mp4", 1, width=640, height=480)
    _, rows, columns = builder.build(ask("video", video, max_pixels=50176)).spans[0].media.grid
    assert 40000 < rows * columns * 14 * 14 <= 50176


def test_a_video_of_one_frame_fills_a_pair(builder, tmp_path):
    assert builder.build(ask("video", write_video(tmp_path / "a.mp4", 0.1))).spans[0].media.grid[0] == 1


def test_a_photo_is_turned_upright(builder, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture().rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    assert torch.equal(
        *(patches(builder.build(ask("image", each))) for each in (tmp_path / "a.png", picture()))
    )


def test_long_audio_is_heard_to_its_end(builder):
    samples = np.concatenate([np.zeros(300 * 16000, np.float32), sound(1)])
    prompt = builder.build(ask("audio", samples))
    features = prompt.spans[0].media.features
    assert prompt.count("audio") == 301 * 25 and features.shape == (30100, 128)
    assert features[-50].max() > features[0].max() + 1


def test_the_context_must_hold_the_reply(builder, standin_folder, make_builder, monkeypatch):
    messages = ask("image", picture(448, 448), max_pixels=448 * 448)
    length = len(builder.build(messages))
    roomy, full = (make_builder(standin_folder, max_model_len=length + room) for room in (1, 0))
    assert len(roomy.build(messages)) == len(roomy.build(messages, max_new_tokens=1)) == length

    monkeypatch.delattr(Features, "image")  # a refusal must come before the features
    assert "lower max_new_tokens to 1" in str(refusal(roomy.build, messages, max_new_tokens=2))
    error = refusal(full.build, messages)
    assert error.code == "context_length_exceeded"
    assert f"{length} tokens" in str(error) and "256 of image" in str(error) and "max_pixels" in str(error)


@pytest.mark.parametrize("kind", ["image", "audio", "video"])
def test_bad_files_are_named(builder, tmp_path, kind):
    (tmp_path / "empty").touch()
    (tmp_path / "junk").write_bytes(b"not media " * 100)
    (tmp_path / "folder").mkdir()
    whole = write_video(tmp_path / "a.mp4") if kind == "video" else write_picture(tmp_path / "a.png")
    (tmp_path / "cut").write_bytes(whole.read_bytes()[:2000])
    (write_picture if kind == "audio" else write_wav)(tmp_path / "other.png")
    for name in ("missing", "empty", "junk", "folder", "cut", *["other.png"] * (kind != "video")):
        error = refusal(builder.build, ask(kind, tmp_path / name))
        assert error.code == ("media_not_found" if name == "missing" else "invalid_media")
        assert str(tmp_path / name) in str(error)


@pytest.mark.parametrize(
    "messages",
    [
        ask("audio", sound(0.02)),
        ask("audio", np.full(8000, np.nan)),
        ask("image", picture(1, 201)),
        ask("video", []),
        ask("video", [picture(), picture(300, 300)]),
    ],
)
def test_unusable_media(builder, messages):
    assert refusal(builder.build, messages).code == "invalid_media"


@pytest.mark.parametrize(
    "messages",
    [
        "Hello",
        [],
        ["Hello"],
        [{"role": "robot", "content": "Hello"}],
        [{"role": "user"}],
        [{"role": "user", "content": ["Hello"]}],
        ask("smell", "rose"),
        ask("text", 3),
        ask("text", "\ud800"),
        ask("image", None),
        ask("image", 3),
        ask("image", picture(), colour=1),
        ask("image", picture(), max_pixels="many"),
        ask("video", [picture()], fps=1),
    ],
)
def test_malformed_messages(builder, messages):
    assert refusal(builder.build, messages).code == "invalid_message"


def test_a_text_models_template_and_no_preprocessor_config(builder, bare_folder, make_builder):
    (bare_folder / "chat_template.jinja").write_text(STRINGS_ONLY)
    messages = [{"role": "system", "content": "Hi"}, *ask("image", picture()), *ask("audio", sound())]
    prompt, expected = make_builder(bare_folder).build(messages), builder.build(messages)
    assert torch.equal(prompt.token_ids, expected.token_ids)
    assert torch.equal(patches(prompt), patches(expected))


def test_a_missing_template_or_tokenizer(bare_folder, make_builder):
    assert "no chat template" in str(refusal(make_builder, bare_folder))
    for name in ("tokenizer.json", "vocab.json"):
        (bare_folder / name).unlink(missing_ok=True)
    assert "no tokenizer" in str(refusal(make_builder, bare_folder))


def test_threads_share_a_builder_and_an_unread_image(builder, tmp_path):
    path = write_picture(tmp_path / "a.png", 300, 300)
    with Image.open(path) as image, ThreadPoolExecutor(8) as pool:
        prompts = list(
            pool.map(lambda n: builder.build(ask("image", image) + ask("text", "<" * n)), range(16))
        )
    for n, prompt in enumerate(prompts):
        expected = builder.build(ask("image", path) + ask("text", "<" * n))
        assert torch.equal(prompt.token_ids, expected.token_ids)
        assert torch.equal(patches(prompt), patches(expected))


def test_a_half_copied_wav_is_heard_with_a_warning(make_builder, standin_folder, tmp_path):
    whole = write_wav(tmp_path / "a.wav", 2.0).read_bytes()
    piped = whole[:4] + b"\xff\xff\xff\xff" + whole[8:]
    builder = make_builder(standin_folder)
    prompts = [
        builder.build([{"role": "user", "content": [{"type": "audio", "audio": data}]}])
        for data in (whole, piped, whole[: 44 + 32000])
    ]
    assert [(prompt.count("audio"), len(prompt.warnings)) for prompt in prompts] == [
        (50, 0),
        (50, 0),
        (25, 1),
    ]
    assert "32,044 of its 64,044 bytes" in prompts[2].warnings[0]
