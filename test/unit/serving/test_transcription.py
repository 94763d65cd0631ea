import asyncio
import json
import threading
from functools import partial
from unittest.mock import patch

import httpx
import numpy as np
import openai
import pytest
import soundfile
from openai.types.audio import (
    TranscriptionTextDeltaEvent,
    TranscriptionTextDoneEvent,
    TranscriptionVerbose,
    TranslationVerbose,
)

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.serving.batch.run import run_batch
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.transcription import decoding
from qwen25_omni_neuron.transcription.pieces import Piece
from qwen25_omni_neuron.transcription.recording import longest_piece
from qwen25_omni_neuron.transcription.task import checked_task
from support.builds import user
from support.files import encoded_bytes, item, pcm_bytes, ruined, tracks_bytes
from support.media import sound, write_wav
from support.serving import MODEL
from support.spying import graph_calls, is_idle, wait_until

RATE = 16000


def wav(tmp_path, seconds):
    write_wav(tmp_path / "clip.wav", seconds)
    return tmp_path / "clip.wav"


def test_the_transcript_is_the_python_apis_and_a_cut_is_reported(server, omni, tmp_path):
    path = wav(tmp_path, 1)
    instruction = "Transcribe the English audio into text without any punctuation marks."
    system = {"role": "system", "content": "You are a speech recognition model."}
    expected = omni.generate(
        [system, *user(instruction, {"type": "audio", "audio": path})], max_new_tokens=36
    )
    create = server.client().audio.transcriptions.with_raw_response.create
    whole = create(model=MODEL, file=path, language="en").parse()
    assert (whole.text, whole.usage.input_tokens) == (expected.text.strip(), expected.usage.prompt_tokens)
    assert whole.cut == [{"start": 0, "end": 1}]
    plain = create(model=MODEL, file=path, language="en", response_format="text")
    assert (plain.parse(), plain.headers["x-transcript-cut"]) == (whole.text, "1 of 1 pieces")


def test_lost_sound_is_reported(server):
    data = ruined(encoded_bytes(sound(3), RATE, "mp3", "mp3"), slice(20, 24), audio=0)
    answer = server.client().audio.transcriptions.with_raw_response.create(model=MODEL, file=("a.mp3", data))
    assert "is damaged" in answer.parse().warnings[0] and answer.headers["x-recording-damaged"] == "true"


def test_other_tracks_are_reported_and_can_be_chosen(server):
    create = partial(server.client().audio.transcriptions.with_raw_response.create, model=MODEL)
    default = create(file=("a", tracks_bytes(1)), response_format="text")
    chosen = create(file=("a", tracks_bytes(0)), response_format="text", extra_body={"audio_track": 2})
    assert default.parse() == chosen.parse() and "x-recording-damaged" not in default.headers
    assert default.headers["x-tracks-left-out"] == "true" and "x-tracks-left-out" not in chosen.headers


def test_text_comes_while_the_recording_is_decoded_and_a_late_refusal_ends_it(server):
    samples = np.zeros(40 * RATE, np.float32)
    samples[: RATE // 5] = sound(0.2)
    decode, seen = server.service.media.decode, threading.Event()

    async def never_whole(*arguments):
        await decode(*arguments)
        await asyncio.to_thread(seen.wait, 600)
        raise InputError("The rest is damaged.")

    create = server.client().audio.transcriptions.create
    with (
        patch.object(server.service.media, "decode", never_whole),
        create(model=MODEL, file=("a", pcm_bytes(samples)), stream=True) as events,
    ):
        assert next(events).delta
        seen.set()
        with pytest.raises(openai.APIError, match="rest is damaged"):
            list(events)
    wait_until(lambda: not server.service.admission.demand)


def test_a_decoder_gets_its_time_again_for_each_stretch_of_sound(omni, tmp_path, monkeypatch):
    for name in decoding._FILES:
        (tmp_path / name).touch()
    monkeypatch.setattr(decoding, "ALLOWANCE_SECONDS", 40)
    recording = item("audio", np.zeros(130 * RATE, np.float32))
    with patch.object(decoding, "renew_time") as renewed:
        decoding._decode(recording, checked_task(), tmp_path, recording.access, omni.engine.model.prompts)
    assert renewed.call_count == 3


def test_a_long_recording_fills_the_slots_needs_no_queue_and_outlasts_a_busy_spell(server, tmp_path):
    service, calls, inside = server.service, [], []
    stream = service.stream

    def watched(messages, options, exact_speech):
        calls.append(options)
        if len(calls) == 6:
            raise HttpError(429, "queue_timeout", "Busy.")
        inside.append(service.admission.demand + 1)
        return stream(messages, options, exact_speech=exact_speech)

    with patch.object(service, "stream", watched):
        # A long prompt leaves room for short pieces only.
        result = server.client().audio.transcriptions.create(
            model=MODEL, file=wav(tmp_path, 24), prompt=_prompt_that_leaves(service, 4)
        )
    assert [piece["start"] for piece in result.cut] == [0, *(piece["end"] for piece in result.cut[:-1])]
    assert (result.cut[-1]["end"], len(result.cut)) == (24, len(calls) - 1)
    assert max(inside) == service.info.slots


def _prompt_that_leaves(service, seconds):
    builder = service.omni.engine.model.prompts
    prompts = ("~1" * count for count in range(200, 500, 10))
    return next(p for p in prompts if longest_piece(checked_task(prompt=p), builder) <= seconds * RATE)


@pytest.fixture
def two_sounds(tmp_path):
    """Sound from 1 to 1.3 s and from 7 to 7.3 s."""
    samples = np.zeros(8 * RATE, np.float32)
    for second in (1, 7):
        samples[second * RATE :][: 3 * RATE // 10] = sound(0.3, seed=second)
    soundfile.write(tmp_path / "two.wav", samples, RATE)
    return tmp_path / "two.wav"


@pytest.mark.slow
def test_verbose_json_has_the_text_of_json_and_the_models_own_figures(server, omni, two_sounds):
    create = partial(server.client().audio.transcriptions.create, model=MODEL, file=two_sounds, language="de")
    raw = create(response_format="verbose_json", timestamp_granularities=["segment"])
    verbose = TranscriptionVerbose.model_validate(raw.to_dict())
    assert (verbose.text, verbose.duration, verbose.language) == (create().text, 8, "german")
    times = [time for each in verbose.segments for time in (each.start, each.end)]
    assert times == pytest.approx([1, 1.3, 7, 7.3], abs=0.11)

    last = verbose.segments[-1]
    heard = soundfile.read(two_sounds, dtype="float32")[0][last.seek * RATE // 100 :]
    messages = checked_task(language="de").messages(heard)
    reply = omni.generate(messages, max_new_tokens=len(last.tokens), logprobs=True)
    assert last.tokens == reply.token_ids
    assert last.avg_logprob == pytest.approx(np.mean([each.logprob for each in reply.logprobs]), abs=1e-4)


@pytest.mark.parametrize("form", ["srt", pytest.param("vtt", marks=pytest.mark.slow)])
def test_subtitles_are_the_python_apis(server, omni, two_sounds, form):
    text = server.client().audio.transcriptions.create(model=MODEL, file=two_sounds, response_format=form)
    assert text == getattr(omni.transcribe(two_sounds, subtitles=True), form)()
    assert text.count(" --> ") == 2


@pytest.mark.filterwarnings("ignore:deprecated")  # the client marks this call so
def test_a_translation_is_the_python_apis(server, omni, tmp_path):
    path = wav(tmp_path, 0.3)
    raw = server.client().audio.translations.create(model=MODEL, file=path, response_format="verbose_json")
    verbose = TranslationVerbose.model_validate(raw.to_dict())
    assert (verbose.text, verbose.language) == (omni.transcribe(path, translate=True).text, "english")
    assert verbose.text != omni.transcribe(path).text


def test_a_streams_deltas_add_up_to_the_transcript(server, two_sounds):
    create = partial(server.client().audio.transcriptions.create, model=MODEL, file=two_sounds)
    *deltas, done = create(stream=True, extra_body={"stream_include_usage": True})
    deltas = [TranscriptionTextDeltaEvent.model_validate(each.to_dict()).delta for each in deltas]
    done, whole = TranscriptionTextDoneEvent.model_validate(done.to_dict()), create()
    assert "".join(deltas) == done.text == whole.text and len(deltas) > 2
    assert done.usage.to_dict() == whole.usage.to_dict()


def test_a_client_that_leaves_a_stream_stops_its_work(server, tmp_path):
    create = server.client().audio.transcriptions.create
    with graph_calls(server.service.omni, "thinker") as calls:
        with create(model=MODEL, file=wav(tmp_path, 15), stream=True) as events:
            next(events)
        wait_until(lambda: is_idle(server.service.omni) and not server.service.admission.demand)
    assert len(calls) < Piece(0, 15 * RATE).max_tokens


def test_silence_is_empty_in_every_format_and_runs_no_graph(server, tmp_path):
    soundfile.write(tmp_path / "room.wav", np.random.default_rng(0).normal(0, 0.002, 3 * RATE), RATE)
    create = partial(server.client().audio.transcriptions.create, model=MODEL, file=tmp_path / "room.wav")
    with graph_calls(server.service.omni, "thinker", "audio") as calls:
        assert (create().text, create().usage.total_tokens) == ("", 0)
        assert "Nothing was transcribed" in create().model_extra["warnings"][0]
        assert [create(response_format=form) for form in ("text", "srt", "vtt")] == ["", "", "WEBVTT\n\n"]
        assert create(response_format="verbose_json").segments == []
        assert [(each.type, each.text) for each in create(stream=True)] == [("transcript.text.done", "")]
    assert calls == []


@pytest.mark.slow
def test_a_batch_translates_and_makes_subtitles(compiled, omni, tmp_path):
    path = wav(tmp_path, 0.3)
    bodies = {name: {"response_format": name} for name in ("text", "srt", "verbose_json")}
    lines = [
        {"custom_id": name, "url": "/v1/audio/translations", "body": {"file": str(path), **body}}
        for name, body in (bodies | {"stream": {"stream": True}}).items()
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    assert run_batch(ServerConfig(compiled=str(compiled)), tmp_path / "in", tmp_path / "out") == 1
    results = map(json.loads, (tmp_path / "out").read_text().splitlines())
    got = {each["custom_id"]: each["response"]["body"] for each in results}
    expected = omni.transcribe(path, translate=True)
    assert got["text"]["text"] == got["verbose_json"]["segments"][0]["text"] == expected.text
    assert (got["srt"]["srt"], got["stream"]["error"]["param"]) == (expected.srt(), "stream")


@pytest.mark.parametrize(
    ("fields", "status", "code"),
    [
        ({"file": b"not sound"}, 400, "invalid_media"),
        ({"file": b""}, 400, "invalid_media"),
        ({"model": "whisper-1"}, 404, "model_not_found"),
        ({"response_format": "diarized_json"}, 400, "invalid_option"),
        ({"language": "xx"}, 400, "invalid_option"),
        ({"temperature": -1}, 400, "invalid_option"),
        ({"stream": True, "response_format": "srt"}, 400, "unsupported_option"),
        ({"stream": True, "file": b"not sound"}, 400, "invalid_media"),
        ({"timestamp_granularities": ["word", "segment"]}, 400, "unsupported_option"),
        ({"prompt": "~1" * 2000}, 400, "context_length_exceeded"),
    ],
)
def test_bad_requests_are_refused(server, tmp_path, fields, status, code):
    with pytest.raises(openai.APIStatusError) as caught:
        server.client().audio.transcriptions.create(**{"model": MODEL, "file": wav(tmp_path, 1), **fields})
    assert (caught.value.status_code, caught.value.code) == (status, code)
    assert server.service.admission.demand == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("seed", 2**64),
        ("prompt", "~1" * 2000),
        ("language", "x" * 99),
        ("timestamp_granularities", "word"),
    ],
    ids=["temperature", "seed", "prompt", "language", "times"],
)
def test_an_error_names_its_field(server, tmp_path, name, value):
    files = {"file": wav(tmp_path, 1).read_bytes()}
    response = httpx.post(
        f"{server.url}/v1/audio/transcriptions", data={name: value}, files=files, timeout=600
    )
    error = response.json()["error"]
    assert error["param"] == name and name in error["message"]


def test_only_an_upload_is_a_file(server, tmp_path):
    broken = {"content": b"junk", "headers": {"content-type": "multipart/form-data; boundary=x"}}
    for body in ({"data": {"file": str(wav(tmp_path, 1))}}, {"json": {}}, broken):
        response = httpx.post(f"{server.url}/v1/audio/transcriptions", **body)
        assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
