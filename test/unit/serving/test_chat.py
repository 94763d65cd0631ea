"""Chat through the official client. These tests know the server by its address alone."""

import base64
import io
import json
import runpy
import sys
import time
import wave
from dataclasses import asdict
from functools import partialmethod
from pathlib import Path

import av
import numpy as np
import openai
import pytest
from openai.resources.chat import Completions
from openai.types.chat import ChatCompletion
from transformers import AutoTokenizer

from qwen25_omni_neuron import AudioChunk
from qwen25_omni_neuron.engine.options import OPTIONS
from qwen25_omni_neuron.engine.outputs import as_pcm16
from support.builds import user
from support.media import write_picture, write_video, write_wav
from support.serving import MODEL

HELLO = user("Hello")
SHORT_SPEECH = {"max_speech_tokens": 27, "speech_quality": "fast"}  # two chunks
SPOKEN = {"voice": "Ethan", "seed": 1, "max_new_tokens": 4, **SHORT_SPEECH}
COMPRESSED = {"mp3": "mp3", "flac": "flac", "opus": "ogg", "aac": "aac"}


def speech(format="pcm16", **extra):
    return {
        "modalities": ["text", "audio"],
        "audio": {"voice": "Ethan", "format": format},
        "seed": 1,
        "extra_body": SHORT_SPEECH | extra,
    }


@pytest.fixture(scope="module")
def ask(client):
    def create(messages=HELLO, **options):
        return client.chat.completions.create(
            messages=messages, **{"model": MODEL, "max_tokens": 4, **options}
        )

    return create


@pytest.fixture(scope="module")
def spoken(omni):
    return omni.generate(HELLO, **SPOKEN)


@pytest.fixture(scope="module")
def streamed(omni):
    events = omni.stream(HELLO, **SPOKEN)
    return as_pcm16(np.concatenate([event.audio for event in events if isinstance(event, AudioChunk)]))


def post(http, **fields):
    """Python's own JSON, which lets NaN and half a surrogate pair through."""
    body = json.dumps({"messages": HELLO, "max_tokens": 2, **fields})
    return http.post("/v1/chat/completions", content=body)


def counts(usage):
    del usage["prompt_tokens_details"]["cached_tokens"]  # which depends on earlier requests
    return usage


def assert_same(completion, reply):
    assert completion.choices[0].message.content == reply.text
    assert counts(completion.usage.model_dump(exclude_none=True)) == counts(asdict(reply.usage))


def decoded(data, format):
    with av.open(io.BytesIO(data), format=COMPRESSED[format]) as container:
        resampler = av.AudioResampler("s16", "mono", 24000)
        frames = [out for frame in [*container.decode(audio=0), None] for out in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def assert_holds(data, format, expected):
    samples = np.frombuffer(data, "<i2") if format in ("wav", "pcm16") else decoded(data, format)
    if format in ("wav", "pcm16", "flac"):
        np.testing.assert_allclose(samples, expected, atol=1)  # another process may round the other way
        return
    # A lossy codec adds a delay and fills its last frame.
    assert 0 <= len(samples) - len(expected) <= 2048
    lag = np.correlate(samples.astype(float), expected.astype(float)).argmax()
    assert np.corrcoef(samples[lag : lag + len(expected)], expected)[0, 1] > 0.7


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.5, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.3, "min_p": 0.1, "seed": 7},
        {
            "logit_bias": {"70": 100, "71": 100},
            "presence_penalty": 2,
            "frequency_penalty": 2,
            "ignore_eos": True,
        },
    ],
)
def test_text_equals_the_python_api(ask, omni, options):
    reply = omni.generate(HELLO, max_new_tokens=6, **options)
    completion = ask(max_completion_tokens=6, extra_body=options)
    assert_same(completion, reply)
    assert completion.choices[0].finish_reason == reply.finish_reason == "length"
    chunks = list(ask(max_tokens=6, extra_body=options, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_stream_helper_with_a_stop_string(client, omni):
    stop = omni.generate(HELLO, max_new_tokens=8).text[-2:]
    reply = omni.generate(HELLO, max_new_tokens=8, stop=stop)
    with client.chat.completions.stream(
        model=MODEL, messages=HELLO, max_tokens=8, stop=[stop], stream_options={"include_usage": True}
    ) as stream:
        completion = stream.get_final_completion()
    assert_same(completion, reply)
    assert (completion.choices[0].message.role, completion.choices[0].finish_reason) == ("assistant", "stop")


def test_logprobs_equal_the_python_api_whole_and_streamed(ask, client, omni):
    options = {"logprobs": True, "top_logprobs": 2}
    tokens = omni.generate(HELLO, max_new_tokens=4, **options).logprobs
    with client.chat.completions.stream(model=MODEL, messages=HELLO, max_tokens=4, **options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    whole = ChatCompletion.model_validate(ask(**options).to_dict(), strict=True)
    for completion in (whole, streamed):
        sent = completion.choices[0].logprobs.content
        assert len(sent) == 4
        for ours, token in zip(sent, tokens, strict=True):
            for one, other in zip([ours, *ours.top_logprobs], [token, *token.top_logprobs], strict=True):
                assert (one.token, tuple(one.bytes)) == (other.token, other.bytes)
                assert one.logprob == pytest.approx(other.logprob, abs=1e-4)
    assert ask().choices[0].logprobs is None


def test_stream_helper_joins_speech(client, spoken, streamed):
    with client.chat.completions.stream(
        model=MODEL, messages=HELLO, max_tokens=4, stream_options={"include_usage": True}, **speech()
    ) as stream:
        completion = stream.until_done().current_completion_snapshot
    audio = completion.choices[0].message.audio
    assert audio.transcript == spoken.text
    assert audio.id.count("audio_") == 1
    assert time.time() < audio.expires_at <= time.time() + 3600
    assert completion.usage.completion_tokens_details.audio_tokens == len(spoken.codes)
    assert_holds(base64.b64decode(audio.data), "pcm16", streamed)


@pytest.mark.parametrize("format", ["wav", "pcm16", *COMPRESSED])
def test_whole_speech(ask, spoken, format):
    completion = ask(**speech(format))
    assert_same(completion, spoken)
    audio = completion.choices[0].message.audio
    assert audio.transcript == spoken.spoken_text
    data = base64.b64decode(audio.data)
    if format == "wav":
        with wave.open(io.BytesIO(data)) as wav:
            assert wav.getparams()[:3] == (1, 2, 24000)
            data = wav.readframes(wav.getnframes())
    assert_holds(data, format, as_pcm16(spoken.audio))


@pytest.mark.parametrize("format", ["wav", *COMPRESSED])
def test_streamed_speech(ask, streamed, format):
    deltas = [chunk.choices[0].delta.audio for chunk in ask(stream=True, **speech(format))][:-1]
    assert all((delta.data is None) != (delta.transcript is None) for delta in deltas)
    pieces = [base64.b64decode(delta.data) for delta in deltas if delta.data]
    assert (len(pieces) > 1) == (format != "flac")  # a FLAC opens with its length, so it comes at the end
    assert len(pieces[0]) > 300, "the first piece holds more than a header"
    assert all(len(piece) % 6 == 0 for piece in pieces[:-1])
    assert_holds(b"".join(pieces), format, streamed)


@pytest.mark.parametrize("format", ["wav", *COMPRESSED])
def test_speech_of_no_samples(ask, format):
    options = speech(format, max_speech_tokens=1)
    assert ask(**options).usage.completion_tokens_details.audio_tokens == 0
    assert list(ask(stream=True, **options))[-1].choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    "spelling", [{"voice": "Ethan"}, {"speaker": "Ethan"}, {"audio": {"voice": {"id": "Ethan"}}}]
)
def test_spellings_of_the_voice(ask, spoken, spelling):
    audio = ask(seed=1, extra_body=SHORT_SPEECH | spelling).choices[0].message.audio
    assert_holds(base64.b64decode(audio.data)[44:], "wav", as_pcm16(spoken.audio))


def test_earlier_spoken_turn(ask, omni):
    message = ask(**speech(max_speech_tokens=51), max_tokens=40).choices[0].message
    text = message.audio.transcript
    whole = omni.generate(HELLO, **SPOKEN | {"max_new_tokens": 40}).text
    assert text and whole.startswith(text) and len(text) < len(whole) / 2  # only what a second holds
    reply = omni.generate([*HELLO, {"role": "assistant", "content": text}, *user("More")], max_new_tokens=4)
    for turn in (
        message,
        {"role": "assistant", "audio": {"id": message.audio.id}},
        {"role": "assistant", "audio": {"id": "expired"}, "content": text},
        {"role": "assistant", "audio": {"id": "expired", "transcript": text}, "content": ""},
    ):
        assert_same(ask([*HELLO, turn, *user("More")]), reply)


def data_url(path):
    return f"data:;base64,{base64.b64encode(path.read_bytes()).decode()}"


def test_media_in_each_dialect(ask, omni, tmp_path):
    image, clip = write_picture(tmp_path / "a.png"), write_wav(tmp_path / "a.wav")
    picture, sound = data_url(image), data_url(clip)
    parts = [
        ({"image_url": {"url": picture, "detail": "auto"}}, {"image": image}),
        ({"input_audio": {"data": sound.partition(",")[2], "format": "wav"}}, {"audio": clip}),
        ({"input_audio": {"data": sound, "format": "wav"}}, {"audio": clip}),
        ({"audio_url": {"url": sound}}, {"audio": clip}),
        ({"video": [picture] * 2}, {"video": [image] * 2}),
    ]
    sent = [{"type": next(iter(part)), **part} for part, _ in parts]
    assert_same(ask(user(*sent)), omni.generate(user(*(part for _, part in parts)), max_new_tokens=4))


def test_the_sound_of_a_video(ask, omni, tmp_path):
    path = write_video(tmp_path / "a.mp4", seconds=1, sound_seconds=1)
    reply = omni.generate(user({"video": path}), max_new_tokens=4, use_audio_in_video=True)
    assert reply.usage.prompt_tokens_details.audio_tokens
    for video, options in (
        (data_url(path), {}),
        (data_url(path), {"use_audio_in_video": True}),
        ({"url": data_url(path)}, {"mm_processor_kwargs": {"use_audio_in_video": [True]}}),
    ):
        messages = user({"type": "video_url", "video_url": video})
        assert_same(ask(messages, extra_body=options), reply)
    silent = ask(messages, extra_body={"use_audio_in_video": False})
    assert silent.usage.prompt_tokens_details.audio_tokens == 0


def test_processor_options_are_defaults_for_the_items(ask, omni, http, tmp_path):
    image = data_url(write_picture(tmp_path / "a.png", 280, 280))
    video = data_url(write_video(tmp_path / "a.mp4", seconds=2))
    sizes = {"min_pixels": 16 * 784, "max_pixels": 25 * 784}
    parts = [
        ({"image_url": {"url": image}}, sizes),
        ({"image_url": {"url": image, "max_pixels": 4 * 784}}, {}),
        ({"video": video}, {**sizes, "fps": 4}),
        ({"video": [image] * 4}, {**sizes, "sample_fps": 0.5}),
        ({"video": video, "nframes": 2}, sizes),
        ({"text": "Hi"}, {}),
    ]
    messages = user(*(part for part, _ in parts))
    reply = omni.generate(user(*(part | added for part, added in parts)), max_new_tokens=4)
    assert_same(ask(messages, extra_body={"mm_processor_kwargs": {**sizes, "fps": [4, 0.5, 1]}}), reply)
    assert post(http, messages=messages, mm_processor_kwargs={**sizes, "fps": 1}).status_code == 200
    for name, value in [("fps", [1, 2]), ("fps", 0), ("max_pixels", 10**400), ("min_pixels", float("nan"))]:
        error = post(http, messages=messages, mm_processor_kwargs={name: value}).json()["error"]
        assert error["code"] == "invalid_option" and error["param"].startswith(f"mm_processor_kwargs.{name}")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "code", "said"),
    [
        ({"n": 2}, "unsupported_option", "set it to 1"),
        ({"reasoning_effort": "high"}, "unsupported_option", 'set it to "none"'),
        ({"functions": [{"name": "f"}]}, "unsupported_option", "Use tools"),
        ({"max_new_tokens": 3}, "unsupported_option", "Use max_tokens"),
        ({"do_sample": True}, "unsupported_option", "Use temperature"),
        ({"audio": {"format": "ogg"}}, "unknown_format", "pcm16, mp3"),
        ({"audio": {"voice": "Nobody"}}, "unknown_voice", "Chelsie, Ethan"),
        ({"audio": {"voice": 1}}, "invalid_option", "audio.voice: "),
        ({"max_tokens": 0}, "invalid_option", "max_tokens"),
        ({"temperature": float("nan")}, "invalid_option", "temperature"),
        ({"messages": []}, "invalid_option", "messages"),
        ({"messages": user("a b " * 2000)}, "context_length_exceeded", "1,024"),
        ({"messages": user("\ud800")}, "invalid_message", "Unicode"),
        ({"messages": [{"role": "user", "content": "Hi", "images": ["x"]}]}, "invalid_message", "images"),
        ({"messages": [{"role": "user", "content": "Hi", "audio": {"id": "x"}}]}, "invalid_message", "audio"),
        (
            {"messages": [{"role": "assistant", "content": "", "audio": {"id": "x"}}]},
            "audio_not_found",
            "content",
        ),
        ({"messages": user({"image_url": "data:;base64,AAAA"})}, "invalid_media", "messages[0]"),
    ],
)
def test_refusals_say_why(http, fields, code, said, stream):
    response = post(http, stream=stream, **fields)
    assert response.status_code == 400
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code", "request_id"}
    assert (error["code"], error["type"]) == (code, "invalid_request_error")
    assert said in error["message"]


@pytest.mark.parametrize(
    "name",
    [
        "messages",
        "modalities",
        "audio",
        "max_tokens",
        "temperature",
        "top_p",
        "top_k",
        "stop",
        "seed",
        "voice",
        "repetition_penalty",
        "speech_quality",
        "stream_options",
        "mm_processor_kwargs",
        "n",
        "\ud800",
    ],
    ids=ascii,
)
def test_odd_values_are_answered_or_refused(http, name):
    odd = [-1, 0, 1e-320, 1e308, 10**30, 10**400, float("inf"), "", "\ud800", [None], [{}], {"\ud800": 1}]
    for value in odd:
        response = post(http, **{"temperature": 1, "max_tokens": 1, name: value})
        assert response.status_code in (200, 400), (value, response.text)


@pytest.mark.parametrize("body", [b"", b"{", b"\xff", b"[]", b"null", b"[" * 5000, b"9" * 5000], ids=len)
def test_bodies_that_are_no_json_object(http, body):
    response = http.post("/v1/chat/completions", content=body)
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": 5000}, "max_tokens"),
        ({"max_completion_tokens": 5000}, "max_completion_tokens"),
        ({"audio": {"voice": "Nobody"}}, "audio.voice"),
        ({"voice": "Nobody"}, "voice"),
        ({"speaker": "Nobody"}, "speaker"),
        ({"audio": {"format": "ogg"}}, "audio.format"),
        ({"top_p": 2}, "top_p"),
        ({"stop": ["a"] * 100_000}, "stop"),
    ],
)
def test_an_error_names_the_option_as_the_client_wrote_it(http, fields, param, stream):
    error = post(http, stream=stream, **fields).json()["error"]
    assert error["param"] == param and f" {param} " in f" {error['message']}"
    assert "max_new_tokens" not in error["message"]


def test_an_error_from_a_media_worker_names_the_option_too(http, tmp_path):
    messages = user({"image_url": data_url(write_picture(tmp_path / "a.png"))})
    error = post(http, messages=messages, max_tokens=5000).json()["error"]
    assert error["param"] == "max_tokens" and "lower max_tokens to" in error["message"]


def test_the_schema_has_every_option_with_its_help(http):
    body = http.get("/openapi.json").json()["paths"]["/v1/chat/completions"]["post"]["requestBody"]
    fields = body["content"]["application/json"]["schema"]["properties"]
    for name, option in OPTIONS.items():
        assert fields["max_tokens" if name == "max_new_tokens" else name]["description"] == option.help
    assert "max_new_tokens" not in fields


def test_a_spoken_reply_keeps_qwens_system_prompt_unless_it_asks_for_the_exact_one(ask):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    text, exact, spoken = (
        ask(messages, **fields).usage.prompt_tokens
        for fields in ({}, speech(max_speech_tokens=2, exact_prompt=True), speech(max_speech_tokens=2))
    )
    assert text == exact < spoken


def test_options_that_ask_for_nothing(ask):
    from_openai = {"n": 1, "user": "me", "seed": None, "reasoning_effort": "none", "verbosity": "medium"}
    no_tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False, "function_call": "none"}
    plain = {"presence_penalty": 0, "logit_bias": {}, "top_logprobs": 0, "response_format": {"type": "text"}}
    from_vllm = {"top_k": -1, "ignore_eos": False, "chat_template_kwargs": {"enable_thinking": False}}
    neutral = ask(
        [{**HELLO[0], "name": None, "refusal": None, "annotations": []}],
        stop=None,
        stream_options={"continuous_usage_stats": True},
        extra_body=from_vllm,
        **from_openai | no_tools | plain,
    )
    assert neutral.choices[0].message == ask().choices[0].message


def test_models_and_health(ask, client, http):
    assert [model.id for model in client.models.list()] == [MODEL]
    assert client.models.retrieve(MODEL).voices == ["Chelsie", "Ethan"]
    assert client.models.retrieve(MODEL).max_body_mib == 128
    assert http.get("/health").status_code == 200
    with pytest.raises(openai.NotFoundError, match=MODEL) as caught:
        ask(model="other")
    assert caught.value.code == "model_not_found"


def test_an_unknown_route_lists_those_that_exist(http):
    response = http.post("/v1/embeddings", json={})
    assert response.status_code == 404
    message = response.json()["error"]["message"]
    for route in ("POST /v1/responses", "POST /tokenize", "WebSocket /v1/realtime", "GET /health"):
        assert route in message
    assert "/page/" not in message


def test_tokenize_counts_the_prompt_that_chat_runs(ask, http, tmp_path):
    picture = {"image_url": data_url(write_picture(tmp_path / "a.png"))}
    body = {
        "messages": user(picture, {"text": "Hi"}),
        "tools": [{"type": "function", "function": {"name": "f"}}],
    }
    counted, usage = http.post("/tokenize", json=body).json(), ask(**body).usage
    assert (counted["count"], counted["max_model_len"], counted["fits"]) == (usage.prompt_tokens, 1024, True)
    assert counted["items"][0]["tokens"] == usage.prompt_tokens_details.image_tokens
    long = http.post("/tokenize", json={"messages": user("a b " * 2000)}).json()
    assert long["count"] > 1024 and not long["fits"]


def test_tokenize_a_text(http, standin):
    tokens = AutoTokenizer.from_pretrained(standin).encode("Ducks, 鸭子.")
    answer = http.post("/tokenize", json={"prompt": "Ducks, 鸭子.", "add_special_tokens": True}).json()
    assert answer == {"count": len(tokens), "max_model_len": 1024, "tokens": tokens}


def test_tokenize_refuses_what_chat_refuses(http, tmp_path):
    local = user({"image": str(write_picture(tmp_path / "a.png"))})
    refused = http.post("/tokenize", json={"messages": local})
    as_chat = post(http, messages=local).json()["error"] | {"request_id": refused.headers["X-Request-Id"]}
    assert (refused.status_code, refused.json()) == (400, {"error": as_chat})
    for body in ({}, [], {"prompt": "a", "messages": HELLO}, {"prompt": "\ud800"}, {"prompt": ["a"]}):
        assert http.post("/tokenize", content=json.dumps(body)).status_code == 400
    assert http.post("/tokenize", json={"prompt": "a", "model": "other"}).status_code == 404


def test_the_example_client(server, spoken, streamed, tmp_path, monkeypatch, capsys):
    # Random weights never end a reply, so the example's request gets limits.
    short = {"max_tokens": 4, "seed": 1, "extra_body": SHORT_SPEECH | {"audio": speech()["audio"]}}
    monkeypatch.setattr(Completions, "create", partialmethod(Completions.create, **short))
    monkeypatch.setattr(sys, "argv", ["client.py", "Hello", str(tmp_path / "out.wav"), server.url])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "client.py"))
    assert capsys.readouterr().out == spoken.text + "\n"
    with wave.open(str(tmp_path / "out.wav")) as wav:
        assert_holds(wav.readframes(wav.getnframes()), "wav", streamed)


def test_sagemakers_routes_are_chat_and_health(http, omni):
    assert [http.request(method, "/ping").json() for method in ("GET", "POST")] == [{"status": "ready"}] * 2
    body, expected = (
        {"messages": user("Hi"), "max_tokens": 4},
        omni.generate(user("Hi"), max_new_tokens=4).text,
    )
    assert http.post("/invocations", json=body).json()["choices"][0]["message"]["content"] == expected
    *events, last = http.post("/invocations", json=body | {"stream": True}).text.split("data: ")[1:]
    deltas = [json.loads(event)["choices"][0]["delta"].get("content", "") for event in events]
    assert ("".join(deltas), last.strip()) == (expected, "[DONE]")


@pytest.mark.parametrize(("origin", "status"), [({}, 400), ({"Origin": "http://other.example"}, 403)])
@pytest.mark.parametrize("given", [{}, {"X-Request-Id": "trace-1"}])
def test_a_response_and_its_error_have_one_id(http, given, origin, status):
    response = http.post("/v1/chat/completions", json={}, headers=given | origin)
    (returned,) = response.headers.get_list("X-Request-Id")
    assert (response.status_code, response.json()["error"]["request_id"]) == (status, returned)
    assert returned == given.get("X-Request-Id", returned)
