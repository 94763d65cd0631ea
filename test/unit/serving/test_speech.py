"""`/v1/audio/speech`, and what a server does for clients that cannot be configured."""

import asyncio
import base64
import io
import json
import threading
import typing
import wave
from urllib.parse import unquote

import av
import httpx
import numpy as np
import openai
import pytest
import soundfile
from openai.types.audio import speech_create_params

from qwen25_omni_neuron import InputError
from qwen25_omni_neuron.engine.pacing.listener import Listener
from qwen25_omni_neuron.engine.stages import dictation, passages
from qwen25_omni_neuron.inputs.script.passages import build_script
from qwen25_omni_neuron.inputs.script.sentences import seconds_to_say
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.speech.tempo import Tempo
from qwen25_omni_neuron.serving.speech.warnings import foreseen_warnings, warning_header
from qwen25_omni_neuron.serving.voices import OPENAI_VOICES, voice_named
from support.builds import user
from support.media import picture
from support.serving import MODEL, running_server
from support.spying import graph_calls, is_idle, wait_until

SHORT = {"max_speech_tokens": 13, "speech_quality": "fast", "seed": 0}
TWO_PASSAGES = "The ducks swim out on the pond at dawn. They come back to the reeds when it rains."


def speech(server, **fields):
    fields = {"model": MODEL, "input": "Hi", "voice": "ash", "extra_body": SHORT, **fields}
    return server.client().audio.speech.create(**fields)


def streaming(server, **fields):
    body = {"input": TWO_PASSAGES, "response_format": "pcm", **SHORT, **fields}
    return httpx.stream("POST", f"{server.url}/v1/audio/speech", content=json.dumps(body), timeout=60)


@pytest.fixture(scope="module")
def expected(server):
    """The samples of the Python API's stream."""

    async def last():
        return [each async for each in server.service.omni.stream_speech("Hi", voice="Ethan", **SHORT)][-1]

    return (asyncio.run_coroutine_threadsafe(last(), server.loop).result().audio * 32767).round()


def test_pcm_and_wav_are_the_samples_of_the_stream(server, expected, caplog):
    assert np.array_equal(np.frombuffer(speech(server, response_format="pcm").content, "<i2"), expected)
    with wave.open(io.BytesIO(speech(server, response_format="wav", voice={"id": "Ethan"}).content)) as wav:
        assert (wav.getframerate(), wav.getnchannels()) == (24000, 1)
        assert np.array_equal(np.frombuffer(wav.readframes(10**6), "<i2"), expected)
    assert "Words may be missing" in caplog.text


@pytest.mark.parametrize(
    ("name", "media_type", "codec"),
    [
        (openai.omit, "audio/mpeg", "mp3"),
        ("wav", "audio/wav", "pcm_s16le"),
        ("flac", "audio/flac", "flac"),
        ("opus", "audio/ogg", "opus"),
        ("aac", "audio/aac", "aac"),
    ],
)
def test_a_player_opens_each_format(server, expected, name, media_type, codec):
    answer = speech(server, response_format=name, speed=1.0)
    assert answer.response.headers["content-type"] == media_type
    with av.open(io.BytesIO(answer.content)) as file:
        assert file.streams.audio[0].codec_context.codec.canonical_name == codec
        seconds = sum(frame.samples / frame.sample_rate for frame in file.decode(audio=0))
    assert -1e-6 <= seconds - len(expected) / 24000 < 0.1  # a lossy codec pads


def test_events_carry_the_same_file_with_usage_and_warnings(server, expected):
    answer = speech(server, response_format="pcm", stream_format="sse")
    lines = [line.removeprefix("data: ") for line in answer.text.splitlines() if line]
    *deltas, done = map(json.loads, lines[:-1])
    assert {each["type"] for each in deltas} == {"speech.audio.delta"} and lines[-1] == "[DONE]"
    data = b"".join(base64.b64decode(each["audio"]) for each in deltas)
    assert np.array_equal(np.frombuffer(data, "<i2"), expected)
    usage = done["usage"]
    assert (done["type"], usage["output_tokens"]) == ("speech.audio.done", 12)
    assert usage["total_tokens"] - 12 == usage["input_tokens"] > 0
    assert "max_speech_tokens" in done["warnings"][0]


def test_a_flac_is_sent_whole_with_the_replys_warnings(server, expected):
    answer = speech(server, response_format="flac")
    assert np.array_equal(soundfile.read(io.BytesIO(answer.content), dtype="int16")[0], expected)
    assert answer.response.headers["content-length"] == str(len(answer.content))
    assert "the speech reached max_speech_tokens" in answer.response.headers["x-warning"]


def test_a_long_flac_is_spread_over_events(server):
    fields = {"response_format": "flac", "stream_format": "sse", "speed": 0.25}
    lines = speech(server, **fields, extra_body=SHORT | {"max_speech_tokens": 41}).text.split("\n\n")
    pieces = [base64.b64decode(json.loads(line.removeprefix("data: "))["audio"]) for line in lines[:-3]]
    assert len(pieces) > 1
    assert len(soundfile.read(io.BytesIO(b"".join(pieces)))[0]) == pytest.approx(4 * 40 * 480, rel=0.1)


@pytest.mark.parametrize("stream_format", ["audio", "sse"])
def test_a_cut_that_can_be_foreseen_is_told_in_a_header(server, stream_format):
    with streaming(server, input="Hi", stream_format=stream_format) as answer:
        assert answer.headers["x-warning"].startswith("Words may be missing: max_speech_tokens is 13,")
        assert answer.read()
    with streaming(server, input="Hi", stream_format=stream_format, max_speech_tokens=15) as answer:
        assert "x-warning" not in answer.headers
        assert answer.read()


@pytest.mark.parametrize("text", ["Hello there.", TWO_PASSAGES, f"{TWO_PASSAGES} " * 20, "ducks " * 30])
def test_a_cut_is_foreseen_for_the_passages_that_the_engine_reads(server, text):
    prompts = server.service.omni.engine.model.prompts
    for limit in (1, 25, 100, 170, 240, 251, 600, 4096):
        passages = build_script(text, prompts, limit / 50).passages
        needed = max(seconds_to_say(prompts.tokenizer.decode(each.token_ids)) for each in passages)
        assert bool(foreseen_warnings(text, limit)) == (needed > (limit - 1) / 50), limit
    assert not foreseen_warnings(text, None)


def test_any_warning_stays_text_in_its_header():
    warnings = ["100%41 of 港口\r\nSet-Cookie: a=b.", "Another."]
    (value,) = warning_header(warnings).values()
    assert value.isascii() and value.isprintable() and unquote(value) == " ".join(warnings)


@pytest.fixture
def silent_ducks(monkeypatch):
    """The Talker makes no sound for a passage about ducks."""
    talk = dictation.talk

    def talk_unless_ducks(request, model, prompt, *rest):
        if "ducks" not in model.prompts.tokenizer.decode(prompt.token_ids):
            yield from talk(request, model, prompt, *rest)

    monkeypatch.setattr(dictation, "talk", talk_unless_ducks)


def test_a_passage_without_sound_is_never_passed_over(server, silent_ducks):
    with streaming(server) as answer, pytest.raises(httpx.RemoteProtocolError):
        answer.read()
    with streaming(server, input="The ducks.", response_format="wav") as answer:
        assert (answer.status_code, json.loads(answer.read())["error"]["code"]) == (500, "speech_incomplete")
    with streaming(server, response_format="flac") as answer:
        assert "reached max_speech_tokens" in answer.headers["x-warning"]
        assert "no sound for 1 of 2 passages" in answer.headers["x-warning"]
    with streaming(server, stream_format="sse") as answer:
        assert b"no sound for 1 of 2 passages" in answer.read()


def test_a_passage_that_runs_on_breaks_off_a_plain_stream(server, monkeypatch):
    monkeypatch.setattr(passages, "RUNAWAY_FACTOR", 0)
    monkeypatch.setattr(passages, "RUNAWAY_SECONDS", 0.6)
    with streaming(server, max_speech_tokens=None) as answer, pytest.raises(httpx.RemoteProtocolError):
        answer.read()


@pytest.mark.parametrize("speed", [0.25, 0.8, 1, 1.5, 4])
def test_speed_changes_the_length_and_not_the_pitch(speed):
    tone, tempo = np.sin(2 * np.pi * 440 * np.arange(96000) / 24000).astype(np.float32) / 2, Tempo(speed)
    made = np.concatenate([*map(tempo.push, np.split(tone, [0, 7, 5000, 30000])), tempo.finish()])
    assert len(made) == pytest.approx(len(tone) / speed, rel=0.03)
    assert np.abs(np.fft.rfft(made)).argmax() * 24000 / len(made) == pytest.approx(440, abs=3)


def test_the_route_applies_the_speed(server, expected):
    slow = speech(server, response_format="pcm", speed=0.5).content
    assert len(slow) / 2 == pytest.approx(2 * len(expected), rel=0.2)


def test_the_engine_paces_the_sound_as_it_will_be_played(server, monkeypatch):
    sent, receive = [], Listener.receive
    monkeypatch.setattr(Listener, "receive", lambda self, now: (receive(self, now), sent.append(self.sent)))
    fast = speech(server, response_format="pcm", speed=2).content
    assert sent[-1] == pytest.approx(len(fast) / 2 / 24000, rel=0.2)


def test_sound_is_sent_as_it_is_made_and_a_failure_breaks_the_transfer(server, expected):
    omni, heard = server.service.omni, threading.Event()

    def fail_in_the_second_passage(*_):
        if omni.engine._dispatcher.running[0].chunks_sent:
            assert heard.wait(60)
            raise RuntimeError("a fault")

    with (
        graph_calls(omni, "dit", before=fail_in_the_second_passage),
        streaming(server, input=f"{TWO_PASSAGES} " * 20) as answer,
    ):
        pieces = answer.iter_bytes()
        assert next(pieces)
        heard.set()
        with pytest.raises(httpx.RemoteProtocolError):
            list(pieces)


@pytest.mark.parametrize("stream_format", ["audio", "sse"])
def test_a_client_that_leaves_stops_the_work(server, stream_format):
    with streaming(server, input=f"{TWO_PASSAGES} " * 40, stream_format=stream_format) as answer:
        pieces = answer.iter_bytes()
        next(pieces)
        (request,) = server.service.omni.engine._dispatcher.running
    wait_until(lambda: is_idle(server.service.omni) and not server.service.admission._streams)
    assert sum(map(len, request.audio)) < 80 * 12 * 480


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"input": " "}, 400, "input"),
        ({"input": "a" * 4097}, 400, "input"),
        ({"input": None}, 400, "input"),
        ({"voice": "Nobody"}, 400, "voice"),
        ({"voice": ""}, 400, "voice"),
        ({"speed": float("nan")}, 400, "speed"),
        ({"input": "\ud800"}, 400, "input"),
        ({"speed": 5}, 400, "speed"),
        ({"response_format": "pcm16"}, 400, "response_format"),
        ({"stream_format": "json"}, 400, "stream_format"),
        ({"instructions": "Whisper."}, 400, "instructions"),
        ({"speech_quality": "best"}, 400, "speech_quality"),
        ({"model": "tts-1"}, 404, "model"),
    ],
)
def test_a_bad_request_names_its_field(server, fields, status, param):
    with streaming(server, **fields) as answer:
        assert (answer.status_code, json.loads(answer.read())["error"]["param"]) == (status, param)


def test_openais_voices_become_ours_unless_the_checkpoint_has_the_name():
    assert voice_named("alloy", ["Chelsie", "Ethan"]) == "Chelsie"
    assert voice_named("onyx", ["Chelsie", "Ethan"]) == "Ethan"
    assert voice_named("nova", ["Chelsie", "Nova"]).lower() == "nova"
    assert voice_named("onyx", ["Ada"]) == "Ada"
    theirs = typing.get_args(typing.get_args(speech_create_params.Voice)[1])
    assert set(theirs) == OPENAI_VOICES.keys()


@pytest.mark.slow
def test_a_server_has_several_names_and_its_own_defaults(compiled):
    defaults = {"max_new_tokens": 2, "max_speech_tokens": 5, "speech_quality": "fast", "max_pixels": 3136}
    defaults["exact_prompt"] = True
    with running_server(compiled, served_model_name=(MODEL, "tts-1"), decode_workers=1, **defaults) as server:
        client = server.client()
        assert [each.id for each in client.models.list()] == [MODEL, "tts-1"]
        assert client.models.retrieve("tts-1").id == "tts-1"
        assert len(speech(server, model="tts-1", response_format="pcm", extra_body={}).content) == 4 * 480 * 2
        assert server.service.options(speech_quality=None).speech_quality == "fast"
        assert server.service.options(speech_quality="high").speech_quality == "high"

        assert server.service.options(exact_prompt=None).exact_prompt
        assert not server.service.options(exact_prompt=False).exact_prompt

        picture(280, 280).save(file := io.BytesIO(), "PNG")
        image = {
            "type": "image",
            "image": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}",
        }

        def counts(**fields):
            audio = {"voice": "alloy", "format": "wav"}
            usage = client.chat.completions.create(
                model="tts-1", messages=user(image), audio=audio, extra_body=fields
            ).usage
            made = usage.completion_tokens_details
            return usage.prompt_tokens_details.image_tokens, made.text_tokens, made.audio_tokens

        assert counts() == (4, 2, 4)
        assert counts(max_tokens=3, max_speech_tokens=3, mm_processor_kwargs={"max_pixels": 12544}) == (
            16,
            3,
            2,
        )


@pytest.mark.parametrize("name", ["speech_quality", "max_speech_tokens", "max_new_tokens", "max_pixels"])
def test_a_bad_default_is_refused_at_the_start(name):
    with pytest.raises(InputError, match=name):
        ServerConfig(compiled="", **{name: 0})
