"""Other APIs' spellings, the limits on a conversation, and its JSON file."""

import base64
import io
import json

import pytest
import torch

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.messages.json_file import read_messages
from qwen25_omni_neuron.inputs.messages.parsing import MAX_CHARACTERS, parse_messages, parse_part
from support.builds import user
from support.media import write_wav

URL = "file:///a"


@pytest.fixture(scope="module")
def builder(standin_folder, make_builder):
    return make_builder(standin_folder)


@pytest.mark.parametrize(
    ("part", "modality", "source", "options"),
    [
        ({"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}, "image", URL, {}),
        (
            {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
            "image",
            URL,
            {"max_pixels": 2**18},
        ),
        ({"type": "image_url", "image_url": URL, "min_pixels": 9}, "image", URL, {"min_pixels": 9}),
        ({"type": "input_image", "image_url": URL, "detail": "high"}, "image", URL, {}),
        ({"type": "image", "url": URL, "audio": None, "uuid": "x"}, "image", URL, {}),
        ({"image": URL}, "image", URL, {}),
        (
            {"type": "input_audio", "input_audio": {"data": "AA", "format": "wav"}},
            "audio",
            "data:;base64,AA",
            {},
        ),
        ({"type": "input_audio", "input_audio": {"data": "data:;base64,AA"}}, "audio", "data:;base64,AA", {}),
        ({"type": "input_audio", "input_audio": {"data": URL, "format": "mp3"}}, "audio", URL, {}),
        (
            {"type": "audio_url", "audio_url": {"url": URL}, "audio_start": 0},
            "audio",
            URL,
            {"audio_start": 0},
        ),
        ({"type": "video_url", "video_url": {"url": URL, "fps": 1}}, "video", URL, {"fps": 1}),
        ({"type": "video_url", "video_url": URL}, "video", URL, {}),
        ({"type": "video", "video": [URL, URL]}, "video", [URL, URL], {}),
    ],
)
def test_spellings(part, modality, source, options):
    item = parse_part(part, "here")
    assert (item.modality, item.source, item.options) == (modality, source, options)


def test_an_openai_conversation_gives_the_same_prompt(builder, tmp_path):
    path = write_wav(tmp_path / "a.wav")
    clip = {"data": base64.b64encode(path.read_bytes()).decode(), "format": "wav"}
    theirs = builder.build(
        [
            {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
            *user({"type": "input_audio", "input_audio": clip}),
            {"role": "assistant", "content": "Yes", "tool_calls": [], "audio": None},
        ]
    )
    ours = builder.build(
        [
            {"role": "system", "content": "Be brief."},
            *user({"type": "audio", "audio": path}),
            {"role": "assistant", "content": "Yes"},
        ]
    )
    assert torch.equal(theirs.token_ids, ours.token_ids)
    assert torch.equal(theirs.spans[0].media.features, ours.spans[0].media.features)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (user({"type": "image", "image": URL, "image_url": URL}), "both"),
        (user({"type": "image_url", "image_url": {}}), "'url'"),
        (user({"type": "image_url", "image_url": {"url": URL, "detail": "fine"}}), "detail"),
        (user({"type": "input_audio", "input_audio": {"data": "AA", "format": "pcm16"}}), "WAV"),
        (user({"text": "Hi", "image": URL}), "'image'"),
        (user({"type": "video", "video": URL, "video_start": -1}), "video_start"),
        (user({"type": "video", "video": URL, "video_end": 0}), "video_end"),
        (user({"type": "video", "video": URL, "fps": 10**400}), "fps"),
        (user({"type": "video", "video": URL, "fps": float("nan")}), "fps"),
        (user({"type": "image_embeds", "image_embeds": URL, "max_pixels": 9}), "no options"),
        ([{"role": "user", "content": "Hi", "images": [URL]}], "would not see"),
        ([{"role": ["user"], "content": "Hi"}], "role"),
    ],
)
def test_nothing_is_dropped_in_silence(messages, cause):
    with pytest.raises(InputError, match=cause):
        parse_messages(messages)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("data:image/png;base64," + "A" * 999, "image at here"),
        ("http://me:p@ss@127.0.0.1:1/a.png?signature=x", "image 'http://127.0.0.1:1/a.png'"),
        ("photos/a@2x?.png", "image 'photos/a@2x?.png'"),
    ],
)
def test_a_name_is_short_and_holds_no_secret(source, name):
    assert parse_part({"image": source}, "here").name == name


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda count: user(*[{"image": URL}] * count), limits.MAX_ITEMS),
        (lambda count: user("Hi") * count, limits.MAX_MESSAGES),
        (lambda count: user("a" * count), MAX_CHARACTERS),
    ],
)
def test_limits(make, limit):
    assert parse_messages(make(limit))
    with pytest.raises(InputError, match=f"the limit is {limit:,}"):
        parse_messages(make(limit + 1))


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_no_marker_can_be_typed_in_any_role(builder, role):
    tokens = builder.tokenizer.added_tokens_decoder
    markers = {index: token.content for index, token in tokens.items() if token.special}
    typed, plain = (
        builder.build([{"role": role, "content": text}]).token_ids.tolist()
        for text in ("".join(markers.values()), "Hi")
    )
    assert [index for index in typed if index in markers] == [index for index in plain if index in markers]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_file_as_editors_save_it(encoding, wrapped):
    messages = user("Grüße, 鸭子 🦆")
    text = json.dumps({"messages": messages} if wrapped else messages, indent=1, ensure_ascii=False)
    assert read_messages(io.BytesIO(text.replace("\n", "\r\n").encode(encoding)), "a.json") == messages


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "line 1"),
        (b'[{"role": "user",\n}]', "not valid JSON"),
        ('["Grüße"]'.encode("cp1252"), "UTF-8"),
        (b'[{"content": "a", "content": "b"}]', "twice"),
        (b'{"messages": [], "temperature": 1}', "temperature"),
        (b"[" * 33 + b"]" * 33, "nested"),
        (b"[" * 100_000, "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(data, cause):
    with pytest.raises(InputError, match=f"^a.json .*{cause}"):
        read_messages(io.BytesIO(data), "a.json")
