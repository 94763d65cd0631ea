"""Transcripts of the user's turns, and sessions that only transcribe."""

import time

import numpy as np
import pytest

from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.realtime import replies, transcripts
from qwen25_omni_neuron.transcription import pieces
from support.realtime import (
    COMMITTED,
    ENDLESS,
    RATE,
    TRANSCRIBED,
    Call,
    as_wav,
    clip_of,
    of_type,
    realtime_call,
    silence,
    spoken,
)
from support.serving import MODEL
from support.spying import graph_calls, held_engine, wait_until

DELTA, FAILED = (f"conversation.item.input_audio_transcription.{name}" for name in ("delta", "failed"))
DETECTED = {"input": {"transcription": {"model": "whisper-1"}}}
COMMITTING = {"input": {"turn_detection": None, "transcription": {}}}


@pytest.fixture(autouse=True)
def short_transcripts(monkeypatch):
    """A random stand-in writes to the limit."""
    monkeypatch.setattr(pieces, "TEXT_TOKENS", 1)
    monkeypatch.setattr(pieces, "SPARE_TOKENS", 4)


def ids(events, kind):
    return [event["item_id"] for event in of_type(events, kind)]


def until_transcribed(call):
    while len(ids(call.log, TRANSCRIBED)) < len(ids(call.log, COMMITTED)):
        call.until(TRANSCRIBED)


def by_the_route(server, clip):
    return server.client().audio.transcriptions.create(
        model=MODEL, file=("clip.wav", as_wav(clip)), extra_body={"punctuation": True}
    )


def test_brisk_turns_are_each_transcribed_while_their_reply_is_spoken(server):
    with realtime_call(server, audio=DETECTED, **ENDLESS) as call:
        for words in ("Hello", "Is anybody there?", "Good morning"):
            call.play(spoken(words), silence(0.8))
            call.until(COMMITTED)
            kinds = [event["type"] for event in call.until(TRANSCRIBED)]
            assert kinds.index("response.output_audio.delta") < kinds.index(DELTA)
            assert "response.done" not in kinds
        last, clip = call.log[-1], clip_of(call, of_type(call.log, COMMITTED)[-1:])
        assert call.retrieve(last["item_id"])["content"][0]["transcript"] == last["transcript"]
    assert ids(call.log, TRANSCRIBED) == ids(call.log, COMMITTED)
    assert last["transcript"] == by_the_route(server, clip).text != ""


def test_a_transcript_waits_for_the_reply_that_the_client_asks_for(server, seen, monkeypatch):
    monkeypatch.setattr(replies, "GRACE_SECONDS", 1)
    with realtime_call(server, audio=COMMITTING) as call:
        with held_engine(server.service) as (_, reached):
            call.play(spoken("Hello"))
            call.send("input_audio_buffer.commit")
            call.send("response.create")
            assert reached.wait(60)
            time.sleep(1.2)
            assert len(seen) == 1
            call.send("response.cancel")  # which has no first sound
            wait_until(lambda: len(seen) == 2)
        call.until(TRANSCRIBED)
    assert "with punctuation marks" in seen[1][1]["content"][0]["text"]


def test_turns_that_the_history_has_dropped_are_transcribed_in_order(server):
    long = np.tile(spoken("Tell me about ducks."), 12)[: 14 * RATE]
    with realtime_call(server, audio=COMMITTING) as call:
        with held_engine(server.service):
            for clip in (long, silence(0.5), long, long, spoken("Hello")):
                call.commit(clip)
            wait_until(lambda: server.service.admission.demand == 3)  # side by side, in all slots but one
            assert not of_type(call.sync(), TRANSCRIBED)  # not even the silent one, which is done
        assert ids(call.log, COMMITTED)[0] in ids(call.log, "conversation.item.deleted")
        until_transcribed(call)
    assert ids(call.log, TRANSCRIBED) == ids(call.log, COMMITTED)
    told = [each["item_id"] for each in call.log if each["type"] in (DELTA, TRANSCRIBED)]
    assert told == sorted(told, key=ids(call.log, COMMITTED).index)


def test_a_reply_waits_for_transcripts_that_are_two_turns_behind(server, seen):
    with realtime_call(server, audio=COMMITTING, output_modalities=["text"]) as call:
        with held_engine(server.service):
            first, _ = (call.commit(spoken(words))["item"]["id"] for words in ("Hello", "Good morning"))
            wait_until(lambda: len(seen) == 2)
            call.send("response.create")
            call.until("response.created")
            call.sync()
            assert len(seen) == 2
        assert first in ids(call.until("response.output_text.delta"), TRANSCRIBED)


def test_a_long_turn_is_cut_as_the_route_cuts_it(server, seen):
    with realtime_call(server, audio=COMMITTING) as call:
        call.commit(spoken("Hello there"), silence(5), spoken("Good morning"))
        *events, done = call.until(TRANSCRIBED)
        clip = clip_of(call, call.log)
    assert len(seen) == 2
    expected = by_the_route(server, clip)
    assert "".join(event["delta"] for event in of_type(events, DELTA)) == done["transcript"] == expected.text
    assert (done["usage"], done["warnings"]) == (expected.usage.model_dump(), expected.warnings)


def test_a_silent_turn_has_an_empty_transcript_and_runs_no_graph(server):
    with (
        realtime_call(server, audio=COMMITTING) as call,
        graph_calls(server.service.omni, "thinker", "audio") as calls,
    ):
        call.commit(silence(0.5))
        assert call.until(TRANSCRIBED)[-1]["transcript"] == ""
    assert calls == []


def test_a_full_queue_only_delays_a_transcript_and_another_failure_is_told(server, monkeypatch):
    errors = [HttpError(429, "queue_full", "Full."), None, HttpError(500, "broken", "Broken.")]

    def preparing(usual=server.service.admission.preparing):
        if error := errors.pop(0):
            raise error
        return usual()

    monkeypatch.setattr(server.service.admission, "preparing", preparing)
    with realtime_call(server, audio=COMMITTING) as call:
        for ending in (TRANSCRIBED, FAILED):
            turn = call.commit(spoken("Hello"))["item"]["id"]
            assert call.until(ending)[-1]["item_id"] == turn
    assert call.log[-1]["error"]["code"] == "broken"


def test_a_turn_that_may_not_push_out_others_is_refused_and_still_transcribed(server):
    with realtime_call(server, audio=DETECTED, truncation="disabled", output_modalities=["text"]) as call:
        call.write("~" * 730)
        call.play(spoken("What is the weather like?"), silence(0.8))
        *_, stopped, error = call.until("error")
        assert error["error"]["code"] == "context_length_exceeded"
        assert call.until(TRANSCRIBED)[-1]["item_id"] == stopped["item_id"]


def test_events_wait_while_too_much_sound_does(server, monkeypatch):
    monkeypatch.setattr(transcripts, "MAX_WAITING_MS", 100)
    with realtime_call(server, audio=COMMITTING) as call:
        call.commit(spoken("Hello"))
        assert of_type(call.sync(), TRANSCRIBED)


@pytest.mark.parametrize("intent", ["transcription", "other"])
def test_a_transcription_session_transcribes_and_never_replies(server, intent):
    with server.client().realtime.connect(model=MODEL, extra_query={"intent": intent}) as connection:
        call = Call(connection)
        assert (call.receive()["session"]["type"] == "transcription") == (intent == "transcription")
        session = call.update(type="transcription", instructions="Be brief.")
        assert (session["object"], "tools" in session) == ("realtime.transcription_session", False)
        assert call.log[-1]["warnings"] == ["This server ignored session.instructions."]
        call.play(spoken("Hello"), silence(0.8), spoken("Good morning"), silence(0.8))
        call.sync()
        until_transcribed(call)
        assert "makes no responses" in call.refusal("response.create")["message"]
    assert len(ids(call.log, TRANSCRIBED)) == 2 and not of_type(call.log, "response.created")
