"""A turn is computed while it is being spoken."""

import numpy as np
import pytest

from support.filming import film, scene, show, steady_sound
from support.realtime import PUSH_TO_TALK, RATE, TEXT, b64, realtime_call, silence, sound_of, spoken, text_of
from support.spying import graph_calls, wait_until


@pytest.fixture
def prefills(server, monkeypatch):
    """The messages of each prefill that has run to its end."""
    done, prefill = [], server.service.prefill

    async def noting(messages, *arguments):
        await prefill(messages, *arguments)
        done.append(messages)

    monkeypatch.setattr(server.service, "prefill", noting)
    return done


def say_slowly(call, prefills, samples):
    """Waits for a prefill after each chunk, as the time of speaking would allow."""
    *chunks, rest = np.split(samples, range(round(2.2 * RATE), len(samples), 2 * RATE))
    for count, chunk in enumerate(chunks, len(prefills) + 1):
        call.play(chunk, piece=10**6)
        wait_until(lambda count=count: len(prefills) == count)
    call.play(rest, piece=10**6)


def at_once(server, samples, **session):
    """The reply to a turn that comes as one item, of which nothing is computed beforehand."""
    with realtime_call(server, **session) as call:
        call.add({"role": "user", "content": [{"type": "input_audio", "audio": b64(samples)}]})
        return call.respond()


def new_tokens(events):
    usage = events[-1]["response"]["usage"]
    return usage["input_tokens"] - usage["input_token_details"]["cached_tokens"]


def assert_same_reply(ours, theirs):
    assert text_of(ours) == text_of(theirs)
    sounds = [np.frombuffer(sound_of(each), "<i2").astype(int) for each in (ours, theirs)]
    assert len(sounds[0]) and np.abs(sounds[0] - sounds[1]).max() <= 1  # other calls may round differently


def test_only_the_last_chunk_is_left_for_the_reply_which_is_that_of_the_whole_turn(server, prefills):
    samples = steady_sound(9)
    with realtime_call(server, audio=PUSH_TO_TALK) as call:
        say_slowly(call, prefills, samples)
        call.commit()
        with graph_calls(server.service.omni, "audio", "talker") as calls:
            events = call.respond()
    whole = at_once(server, samples)
    assert_same_reply(events, whole)
    template = new_tokens(at_once(server, samples[: 2 * RATE], cache_salt="new")) - 50
    assert 25 < new_tokens(events) < 25 + template
    assert [bucket for name, bucket in calls if name == "audio"] == ["chunks_1"]
    assert sum(bucket.startswith("prefill") for _, bucket in calls) == 1


def test_a_louder_sound_later_has_the_earlier_chunks_computed_again(server, prefills):
    samples = np.concatenate([silence(1), steady_sound(4) // 50, steady_sound(0.5)])
    with realtime_call(server, audio=PUSH_TO_TALK) as call:
        say_slowly(call, prefills, samples)
        call.commit()
        events = call.respond()
    assert len(prefills) == 2 and new_tokens(events) > 25 * 5.5
    assert_same_reply(events, at_once(server, samples))


def test_a_detected_turn_is_prefilled_and_silence_is_not(server, prefills):
    speech = spoken("She sells sea shells by the sea shore and what is the weather like in Oslo")
    with realtime_call(server) as call:
        call.play(silence(5), piece=10**6)
        call.sync()
        call.play(speech[: 3 * RATE], piece=10**6)
        wait_until(lambda: prefills)
    assert [75 <= messages[-1]["content"][0]["audio"].extent.tokens <= 85 for messages in prefills] == [True]


def test_frames_are_encoded_and_prefilled_as_they_come(server, prefills, configure):
    configure(max_pixels=24 * 28 * 28)
    images, samples, omni = list(map(scene, range(10))), steady_sound(5), server.service.omni
    with realtime_call(server, **TEXT) as call:
        film(call, samples[: 4 * RATE], images[:8])

        def has_caught_up():
            call.send("input_audio_buffer.append", audio="")
            last = prefills[-1][-1]["content"][0] if prefills else {}
            extent = last["video"].extent if "video" in last else None
            return extent and (extent.grid[0], extent.sound_tokens) == (4, 100)

        wait_until(has_caught_up)
        show(call, images[8], "last")
        call.sync()
        with graph_calls(omni, "vision") as calls:
            call.commit(samples[4 * RATE :][: RATE // 10])
            events = call.respond()
    assert len(calls) == 1
    assert new_tokens(events) < 50 + 3 + 24 + 30


def test_a_transcription_session_and_a_full_buffer_prefill_nothing(server, prefills):
    with realtime_call(server, **TEXT) as call:
        call.play(steady_sound(21), piece=10**7)
        call.play(steady_sound(3), piece=10**6)
        call.send("input_audio_buffer.clear")
        call.send("session.update", session={"type": "transcription"})
        call.play(steady_sound(3), piece=10**6)
        call.send("input_audio_buffer.commit")
        call.until("conversation.item.input_audio_transcription.completed")
    assert not prefills
