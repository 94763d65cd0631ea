"""`Omni.stream`: early, faithful, and stoppable."""

import signal
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron import AudioChunk, InputError, Omni, Reply, TextDelta
from qwen25_omni_neuron.components.dit.tiling import stream_tile
from qwen25_omni_neuron.engine.stages import token2wav
from support.builds import user
from support.measures import snr_db
from support.spying import graph_calls, is_idle, wait_until

HELLO = user("Hello")
SPEECH = {"voice": "Ethan", "seed": 1, "max_new_tokens": 6}
ENDLESS = {"voice": "Ethan", "max_new_tokens": 900, "speech_quality": "fast"}


@pytest.fixture(scope="module")
def omni(build, standin):
    """With the default buckets, which set the chunk schedule, and a single slot."""
    with Omni.load(build(standin, buckets=None, max_num_seqs=1), progress=False) as loaded:
        yield loaded


def chunks_of(events):
    return [event.audio for event in events if isinstance(event, AudioChunk)]


def blocks(calls):
    return sum(int(bucket.removeprefix("blocks_")) for _, bucket in calls)


@pytest.fixture(scope="module")
def nine_seconds(omni):
    with graph_calls(omni, "dit") as whole_calls:
        whole = omni.generate(HELLO, max_speech_tokens=451, **SPEECH)
    with graph_calls(omni, "dit") as streamed_calls:
        events = list(omni.stream(HELLO, max_speech_tokens=451, **SPEECH))
    return whole, events, blocks(streamed_calls) / blocks(whole_calls)


def test_the_events_join_into_the_reply(nine_seconds):
    whole, (*pieces, reply), _ = nine_seconds
    assert isinstance(reply, Reply)
    assert (reply.token_ids, reply.codes) == (whole.token_ids, whole.codes)
    assert "".join(piece.text for piece in pieces if isinstance(piece, TextDelta)) == whole.text
    assert np.array_equal(np.concatenate(chunks_of(pieces)), reply.audio)
    assert len(reply.audio) == 9 * reply.sample_rate


def test_streamed_speech_is_close_to_the_whole_and_has_no_step_at_a_seam(nine_seconds):
    whole, events, _ = nine_seconds
    streamed = events[-1].audio
    print(f"streamed against whole: {snr_db(streamed, whole.audio):.1f} dB")
    assert snr_db(streamed, whole.audio) >= 55
    seams = np.cumsum([len(chunk) for chunk in chunks_of(events)])[:-1]
    assert len(seams) >= 6
    extra_step = np.abs(np.diff(streamed) - np.diff(whole.audio))[seams - 1]
    assert extra_step.max() < 0.02 * np.abs(np.diff(whole.audio)).mean()


def test_streaming_adds_little_dit_work(nine_seconds):
    print(f"streamed DiT work: {nine_seconds[2]:.2f} times")
    assert 1 < nine_seconds[2] <= 1.5


def test_the_first_audio_needs_24_codes_and_no_finished_text(omni):
    with graph_calls(omni, "thinker", "talker", "dit") as calls, omni.stream(HELLO, **ENDLESS) as events:
        first = next(event for event in events if isinstance(event, AudioChunk))
    before = [component for component, _ in calls[: calls.index(("dit", "blocks_2"))]]
    assert before.count("talker") == 24  # a prefill and 23 steps
    assert before.count("thinker") == 25
    assert len(first.audio) == 0.24 * first.sample_rate


@pytest.mark.parametrize("codes", [0, 1, 23, 24, 25, 36, 49])
def test_any_length_streams_to_the_same_length(omni, codes):
    options = {**SPEECH, "max_speech_tokens": codes + 1, "speech_quality": "fast"}
    *_, reply = omni.stream(HELLO, **options)
    assert len(reply.audio) == 480 * codes
    if codes:
        assert snr_db(reply.audio, omni.generate(HELLO, **options).audio) >= 55


def test_the_audio_does_not_depend_on_the_clock(omni):
    options = {**SPEECH, "max_speech_tokens": 80, "speech_quality": "fast"}
    runs = []
    for slow in ("talker", "dit"):
        with graph_calls(omni, slow, before=lambda *_: time.sleep(0.005)):
            runs.append(chunks_of(omni.stream(HELLO, **options)))
    assert all(np.array_equal(*pair) for pair in zip(*runs, strict=True))


def test_fast_takes_nine_evaluations_and_stays_near(omni):
    options = {**SPEECH, "max_speech_tokens": 25}
    with graph_calls(omni, "dit") as calls:
        fast = omni.generate(HELLO, speech_quality="fast", **options)
        assert len(calls) == 9
        high = omni.generate(HELLO, **options)
        assert len(calls) == 9 + 36
    assert 20 < snr_db(fast.audio, high.audio) < 100


def test_bad_input_is_raised_by_the_call_itself(omni):
    with pytest.raises(InputError, match="high, fast"):
        omni.stream(HELLO, voice="Ethan", speech_quality="best")


@pytest.fixture
def interruptible():
    """A shell starts background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("how", ["close", "drop", "close from another thread", "ctrl-c"])
def test_leaving_a_stream_stops_its_work_and_frees_its_slot(omni, how):
    with graph_calls(omni, "talker") as calls:
        events = omni.stream(HELLO, **ENDLESS)
        next(events)
        if how == "close":
            events.close()
        elif how == "drop":
            del events
        elif how == "ctrl-c":
            threading.Timer(0.05, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                list(events)
        else:
            threading.Timer(0.05, events.close).start()
            assert not any(isinstance(event, Reply) for event in events)
        wait_until(lambda: is_idle(omni))
    assert len(calls) < 1000
    assert omni.generate(HELLO, max_new_tokens=2).finish_reason == "length"


def test_a_reader_that_stalls_holds_up_nobody_and_loses_nothing(omni, monkeypatch):
    monkeypatch.setattr(token2wav, "MAX_UNREAD_SECONDS", 0.4)
    with graph_calls(omni, "dit") as calls:
        stalled = omni.stream(HELLO, max_speech_tokens=101, speech_quality="fast", **SPEECH)
        assert len(omni.generate(HELLO, max_new_tokens=50).token_ids) == 50  # it needs the only slot
        assert len(calls) == 2 * 9  # two chunks of 0.24 s
        assert sum(map(len, chunks_of(stalled))) == 100 * 480


@given(sizes=st.sets(st.integers(2, 40), min_size=1, max_size=5))
def test_chunks_grow_and_never_outgrow_what_has_gone_before(sizes):
    start, last = 0, 0
    while start < 100:
        tile = stream_tile(start, sorted(sizes), look_ahead=1)
        assert tile.size in sizes
        assert last <= tile.finished <= max(start, min(sizes) - 1)
        start, last = start + tile.finished, tile.finished
    assert last == max(sizes) - 1
