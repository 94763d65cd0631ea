"""Turn-taking, with real speech and Silero's real detector."""

import base64
import io
import re
import sys
import time
from importlib.metadata import distribution
from unittest.mock import patch

import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.serving.realtime.formats import FORMATS
from qwen25_omni_neuron.serving.realtime.voice_activity import VoiceActivity, WindowResampler
from support.measures import snr_db
from support.realtime import (
    COMMITTED,
    DETECT_ONLY,
    PUSH_TO_TALK,
    RATE,
    SHORT,
    STARTED,
    STOPPED,
    TEXT,
    as_wav,
    b64,
    clip_of,
    held_reply,
    of_type,
    realtime_call,
    silence,
    sound_of,
    spoken,
    text_of,
    times,
)
from support.serving import MODEL
from support.spying import graph_calls, is_idle, wait_until

FIRST, SECOND = "What is the weather like?", "And what about tomorrow?"


def ms(*sounds):
    return 1000 * sum(map(len, sounds)) / RATE


def chat_reply(server, clip):
    """The text and the streamed sound that the chat route gives for a clip."""
    content = [{"type": "input_audio", "input_audio": {"data": b64(as_wav(clip)), "format": "wav"}}]
    chunks = server.client().chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": content}],
        audio={"voice": "Chelsie", "format": "pcm16"},
        max_tokens=SHORT["max_output_tokens"],
        seed=SHORT["seed"],
        stream=True,
        extra_body={"max_speech_tokens": SHORT["max_speech_tokens"], "speech_quality": "live"},
    )
    deltas = [delta.audio for chunk in chunks if (delta := chunk.choices[0].delta).audio]
    return "".join(each.transcript or "" for each in deltas), base64.b64decode(
        "".join(each.data or "" for each in deltas)
    )


def test_two_turns_are_found_answered_and_computed_once(server):
    omni = server.service.omni
    with realtime_call(server, max_speech_tokens=101) as call:  # long enough for a word
        call.play(silence(1), spoken(FIRST), silence(0.8))
        first = call.until("response.done")
        wait_until(lambda: is_idle(omni))  # between turns it holds no slot
        omni.engine.model.media_cache.clear()
        with graph_calls(omni, "audio") as encoded:
            call.play(spoken(SECOND), silence(0.8))
            second = call.until("response.done")
    (start, end), (next_start, _) = times(first + second)
    assert 1000 - 300 - 64 <= start <= 1000 - 300 + 100
    assert -50 <= end - ms(silence(1), spoken(FIRST)) <= 250
    assert next_start > end
    assert [event["type"] for event in first[:7]] == [
        STARTED,
        STOPPED,
        "input_audio_buffer.committed",
        "conversation.item.added",
        "conversation.item.done",
        "response.created",
        "response.output_item.added",
    ]
    assert len(sound_of(first)) == len(sound_of(second)) == 2 * 480 * 100
    earlier, later = (each[-1]["response"]["usage"] for each in (first, second))
    assert later["input_token_details"]["cached_tokens"] >= earlier["input_tokens"]
    assert len(encoded) == 1


def test_a_pause_in_a_sentence_is_one_turn_with_the_chat_routes_reply(server):
    omni = server.service.omni
    with realtime_call(server) as call:
        call.update(speech_quality="live")
        call.write("An earlier turn.")
        before = call.respond()[-1]["response"]["usage"]["input_tokens"]
        with graph_calls(omni, "talker") as calls:
            call.play(silence(0.2), spoken("Tell me"), silence(0.35))
            wait_until(lambda: calls)  # a reply has started in the pause,
            assert [event["type"] for event in call.sync()] == [STARTED]  # and the client hears nothing of it
        call.play(spoken("about ducks."), silence(0.8))
        events = call.until("response.done")
        assert len(of_type(call.log, STOPPED)) == len(of_type(events, "response.created")) == 1
        assert events[-1]["response"]["usage"]["input_token_details"]["cached_tokens"] >= before
        assert len(clip_of(call, events)) / 2 > len(spoken("Tell me")) + len(spoken("about ducks."))

    with realtime_call(server, speech_quality="live") as call:
        call.play(silence(0.2), spoken("Tell me"), silence(0.35), spoken("about ducks."), silence(0.8))
        events = call.until("response.done")
        text, sound = chat_reply(server, clip_of(call, events))
    assert text_of(events) == text
    ours, theirs = (np.frombuffer(each, "<i2").astype(int) for each in (sound_of(events), sound))
    assert np.abs(ours - theirs).max() <= 1  # a cached prefix may round differently


def test_the_early_reply_is_held_until_the_turn_ends_and_is_not_made_again(server):
    omni = server.service.omni
    with realtime_call(server) as call:
        with graph_calls(omni, "dit") as calls:
            call.play(spoken(SECOND), silence(0.35))
            wait_until(lambda: calls and is_idle(omni))
        assert [event["type"] for event in call.sync()] == [STARTED]
        with graph_calls(omni, "thinker") as calls:
            call.play(silence(0.4))
            assert sound_of(call.until("response.done"))
        assert not calls


def test_a_change_during_the_pause_is_in_the_reply(server):
    with realtime_call(server) as call:
        call.play(spoken(SECOND), silence(0.35))
        call.update(output_modalities=["text"])
        call.play(silence(0.4))
        events = call.until("response.done")
    assert of_type(events, "response.output_text.delta")
    assert not sound_of(events)


def test_speaking_over_a_reply_stops_it(server):
    with realtime_call(server, max_output_tokens=200, max_speech_tokens=4000) as call:
        call.play(spoken(FIRST), silence(0.8))
        call.until("response.output_audio.delta")
        call.play(spoken("Stop there."))
        events = call.until("response.done")
        response = events[-1]["response"]
        assert (response["status"], response["status_details"]["reason"]) == ("cancelled", "turn_detected")
        assert of_type(events, STARTED)
        wait_until(lambda: is_idle(server.service.omni))
        assert not sound_of(call.sync())
        kept = call.retrieve(response["output"][0]["id"])["content"][0]["transcript"]
    assert text_of(call.log).startswith(kept)
    assert len(kept) < len(text_of(call.log))


def test_a_turn_that_may_not_interrupt_is_answered_afterwards(server):
    patient = {"input": {"turn_detection": {"type": "server_vad", "interrupt_response": False}}}
    with realtime_call(server, audio=patient) as call:
        call.send("response.create", response={"max_speech_tokens": 4000})
        call.play(spoken(FIRST), silence(0.8))
        assert not of_type(call.until("input_audio_buffer.committed"), "response.done")
        call.send("response.cancel")
        assert call.until("response.done")[-1]["response"]["status"] == "cancelled"
        assert sound_of(call.until("response.done"))


def test_noise_alone_is_no_turn_and_does_not_pile_up(server):
    noise = np.random.default_rng(0).normal(0, 2000, 25 * RATE).astype("<i2")  # more than a clip may hold
    noise[RATE : RATE + 200] = 30000  # a click
    with realtime_call(server) as call:
        call.play(noise, piece=10**6)
        assert call.sync() == []


def test_how_the_sound_is_cut_into_events_changes_nothing(server):
    found = []
    for piece in (4800, 1237, 10**7):  # an odd size splits samples
        with realtime_call(server, audio=DETECT_ONLY) as call:
            call.play(silence(0.5), spoken(FIRST), silence(0.8), spoken(SECOND), silence(0.8), piece=piece)
            events = call.sync()
            assert not of_type(events, "response.created")
            found.append((times(events), clip_of(call, events[:5])))
    assert len(found[0][0]) == 2
    assert found[0] == found[1] == found[2]


def test_the_settings_move_the_turns_edges(server):
    def turns(**detection):
        settings = {"type": "server_vad", "create_response": False, **detection}
        with realtime_call(server, audio={"input": {"turn_detection": settings}}) as call:
            call.play(silence(0.7), spoken("Hello"), silence(0.6), spoken("Hello"), silence(1.1))
            return times(call.sync())

    usual = turns(silence_duration_ms=400)
    assert len(usual) == 2
    assert turns(silence_duration_ms=900, prefix_padding_ms=600) == [(usual[0][0] - 300, usual[1][1])]
    assert turns(threshold=1.0) == []


def test_speech_that_never_pauses_ends_its_turn_at_the_limit(server):
    always = {"type": "server_vad", "create_response": False, "threshold": 0}
    with realtime_call(server, audio={"input": {"turn_detection": always}}) as call:
        call.play(silence(21), piece=10**6)
        assert of_type(call.sync(), STOPPED)[0]["audio_end_ms"] == 512 * 40  # half the context


@pytest.mark.parametrize("law", ["ULAW", "ALAW"])
def test_a_telephone_call(server, law):
    def converted(data):
        return soundfile.read(io.BytesIO(data), format="raw", subtype=law, samplerate=8000, channels=1)[0]

    raw, form = io.BytesIO(), {"format": {"type": f"audio/pcm{law[0].lower()}"}}
    soundfile.write(raw, np.concatenate([spoken(FIRST, 8000), silence(0.8, 8000)]), 8000, law, format="raw")
    with realtime_call(server, audio={"input": form, "output": form}) as call:
        call.play(raw.getvalue(), piece=160)
        events = call.until("response.done")
        assert -50 <= times(events)[0][1] - ms(spoken(FIRST)) <= 300
        call.send("conversation.item.delete", item_id=events[-1]["response"]["output"][0]["id"])
        wide = sound_of(call.respond(audio={"output": {"format": {"type": "audio/pcm"}}}))
    expected = soxr.resample(np.frombuffer(wide, "<i2") / 2**15, RATE, 8000)
    assert snr_db(converted(sound_of(events)), expected) > 25  # G.711 itself gives at most 38 dB


def test_push_to_talk_commits_all_of_the_buffer_and_starts_no_reply(server):
    with realtime_call(server, audio=PUSH_TO_TALK) as call:
        call.play(spoken(SECOND))
        call.send("input_audio_buffer.clear")
        call.play(spoken(FIRST), silence(0.8), piece=1237)
        call.send("input_audio_buffer.commit")
        events = call.sync()
        assert [event["type"].rpartition(".")[2] for event in events] == [
            "cleared",
            "committed",
            "added",
            "done",
        ]
        assert clip_of(call, events) == bytes(spoken(FIRST)) + bytes(silence(0.8))


def test_an_open_microphone_keeps_its_newest_sound_and_the_turn_says_so(server):
    sound = (np.arange(25 * RATE) % 9973).astype("<i2")
    with realtime_call(server, **TEXT) as call:
        call.play(sound[: 24 * RATE], piece=48000)
        (warning,) = call.commit(sound[24 * RATE :])["warnings"]
        assert clip_of(call, call.log) == bytes(sound[-20480 * 24 :])
        assert "warnings" not in call.commit(silence(1))
    assert "oldest 4.52 s" in warning


def test_a_tap_on_the_talk_button_is_a_turn(server):
    with realtime_call(server, **TEXT) as call:
        call.commit(tap := silence(0.04) + 9)
        assert clip_of(call, call.log) == bytes(tap) + bytes(silence(0.06))


def test_of_a_turn_too_long_beside_the_instructions_the_model_hears_the_end(server, seen):
    sound = np.random.default_rng(0).integers(-9000, 9000, 16 * RATE, "<i2")
    with realtime_call(server, instructions="~" * 500, **TEXT) as call:
        (warning,) = call.commit(sound)["warnings"]
        usage = call.respond()[-1]["response"]["usage"]
        heard_ms = round(1000 * float(re.search(r"last ([\d.]+) s", warning)[1]))
        assert "warnings" not in call.commit(sound[-heard_ms * 24 :])
        call.respond()
    assert 760 < usage["input_tokens"] <= 768
    cut, short = (
        messages[-1]["content"][0]["audio"].measured.makers["audio"]().features for messages in seen
    )
    assert cut.equal(short)


def test_a_commit_under_detection_takes_all_that_was_appended_or_finds_nothing(server):
    seconds = np.arange(3 * RATE) / RATE
    melody = (8000 * np.sin(2 * np.pi * (440 + 220 * (seconds // 0.5 % 3)) * seconds)).astype("<i2")
    with realtime_call(server, audio=DETECT_ONLY) as call:

        def committed(*sounds):
            call.log.clear()
            call.commit(*sounds)
            return clip_of(call, call.log)

        assert committed(melody) == bytes(melody)
        assert committed(silence(1), spoken(FIRST)) == bytes(silence(1)) + bytes(spoken(FIRST))
        assert times(call.log)[0][1] == int(ms(melody, silence(1), spoken(FIRST)))  # its speech has stopped
        call.play(silence(0.5), spoken(SECOND), silence(1))
        call.until("conversation.item.done")
        assert call.refusal("input_audio_buffer.commit")["code"] == "input_audio_buffer_commit_empty"
        assert committed(melody).endswith(bytes(melody))
        call.play(silence(0.5), spoken(SECOND), silence(1))
        call.update(audio=PUSH_TO_TALK)
        assert committed(silence(0.2))  # with the detector off, that is the client's choice


def test_a_quiet_voice_over_rumble_is_one_turn(server):
    words = spoken(
        "She sells sea shells by the sea shore and what is the weather like in Oslo this afternoon?"
    )
    voice = np.pad(words / words.std() * 10 ** (-41 / 20), (RATE, 2 * RATE))
    noise = np.fft.rfft(np.random.default_rng(0).standard_normal(len(voice)))
    rumble = np.fft.irfft(noise / (1 + (np.fft.rfftfreq(len(voice), 1 / RATE) / 80) ** 2), len(voice))
    with realtime_call(server, audio=DETECT_ONLY) as call:
        call.play(((voice + rumble / rumble.std() * 10 ** (-23 / 20)) * 32767).astype("<i2"), piece=10**6)
        ((start, end),) = times(call.sync())
    assert start < 1100 and end > 700 + ms(words)


@given(st.sampled_from([(24000, 16000), (8000, 8000)]), st.lists(st.integers(1, 5), min_size=3, max_size=6))
def test_the_detector_hears_one_stream_however_it_is_cut(rates, counts):
    def hum(rate, lag=0):
        return np.sin(2 * np.pi * 70 * (np.arange(sum(counts) * rate * 32 // 1000) / rate - lag), dtype="f4")

    resampler = WindowResampler(*rates)
    pieces = np.split(hum(rates[0]), np.cumsum(counts)[:-1] * rates[0] * 32 // 1000)
    windows = [resampler.push(piece) for piece in pieces]
    assert list(map(len, windows)) == counts
    assert snr_db(np.concatenate(windows).ravel()[64:], hum(rates[1], lag=0.002)[64:]) > 60


@pytest.mark.parametrize("name, rate", [("audio/pcm", 16000), ("audio/pcmu", 8000)])
def test_the_detector_gives_the_chances_of_its_makers_own_wrapper(name, rate):
    theirs = torch.jit.load(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit"))
    form = FORMATS[name]
    data = form.encode(np.pad(spoken(FIRST, form.rate), form.rate))[: 96 * 32 * form.bytes_a_ms]
    windows = WindowResampler(form.rate, rate).push(form.as_floats(data))
    expected = [theirs(torch.from_numpy(each), rate).item() for each in windows]
    assert min(expected) < 0.1 < 0.9 < max(expected)
    assert VoiceActivity(form)._chances(data) == pytest.approx(expected, abs=1e-4)


def test_silence_is_a_turn_once_the_last_reply_has_been_played(server):
    timing_out = {"input": {"turn_detection": {"type": "server_vad", "idle_timeout_ms": 1600}}}
    with realtime_call(server, audio=timing_out, output_modalities=["text"]) as call:
        with held_reply(server, call):
            call.play(silence(3.2))
            assert not of_type(call.sync(), COMMITTED)
        call.until("response.done")
        call.play(silence(1.5))
        assert call.sync() == []
        call.play(silence(0.2))
        timeout, committed, *_ = call.until("response.done")
        assert timeout["type"] == "input_audio_buffer.timeout_triggered"
        assert (timeout["audio_start_ms"], timeout["audio_end_ms"]) == (3200, 4800)
        assert committed["item_id"] == timeout["item_id"] and clip_of(call, [committed]) == bytes(
            silence(1.6)
        )

        with patch("qwen25_omni_neuron.serving.realtime.response.time") as clock:
            clock.monotonic.return_value = time.monotonic() + 600  # so its sound is still being played
            call.respond(output_modalities=["audio"])
        call.play(silence(4))
        assert call.sync() == []


def test_the_detector_leaves_pytorchs_threads_alone(server):
    with realtime_call(server) as call:
        call.play(silence(0.1))
        call.sync()
    assert "silero_vad" not in sys.modules  # importing it sets one thread for the whole process
