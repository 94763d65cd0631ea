"""`Omni.stream`: early, faithful, and stoppable."""

import math
import re
import signal
import threading
import time
from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron import AudioChunk, InputError, Omni, Reply, TextDelta
from qwen25_omni_neuron.components.dit.schedule import chunks
from qwen25_omni_neuron.components.dit.solver import EULER, RUNGE_KUTTA
from qwen25_omni_neuron.components.vocoder.runner import VocoderStream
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
    """How many blocks the DiT evaluated."""
    return sum(math.prod(map(int, re.findall(r"\d+", bucket))) for _, bucket in calls)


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


@pytest.mark.parametrize(("quality", "codes", "seconds"), [("fast", 24, 0.24), ("live", 12, 0.16)])
def test_the_first_audio_needs_few_codes_and_no_finished_text(omni, quality, codes, seconds):
    options = {**ENDLESS, "speech_quality": quality}
    wait_until(lambda: is_idle(omni))
    with graph_calls(omni, "thinker", "talker", "dit") as calls, omni.stream(HELLO, **options) as events:
        first = next(event for event in events if isinstance(event, AudioChunk))
    before = [component for component, _ in calls[: calls.index(("dit", "blocks_2_evaluations_3"))]]
    assert before.count("talker") == codes  # one of them is the prefill
    assert codes < before.count("thinker") < 2 * codes  # it runs on while a character is incomplete
    assert len(first.audio) == seconds * first.sample_rate


@pytest.mark.parametrize("codes", [0, 1, 23, 24, 25, 36, 49])
def test_any_length_streams_to_the_same_length(omni, codes):
    options = {**SPEECH, "max_speech_tokens": codes + 1, "speech_quality": "fast"}
    *_, reply = omni.stream(HELLO, **options)
    assert len(reply.audio) == 480 * codes
    if codes:
        assert snr_db(reply.audio, omni.generate(HELLO, **options).audio) >= 55


@pytest.mark.parametrize("codes", [0, 1, 11, 12, 13, 24, 36, 37, 49])
def test_live_has_the_text_the_codes_and_the_length_of_high(omni, codes):
    options = {**SPEECH, "max_speech_tokens": codes + 1}
    *_, live = omni.stream(HELLO, speech_quality="live", **options)
    high = omni.generate(HELLO, **options)
    assert (live.token_ids, live.codes, len(live.audio)) == (high.token_ids, high.codes, 480 * codes)
    if codes:
        assert snr_db(live.audio, high.audio) > 20  # as `fast` is held to


def test_live_returned_whole_is_high(omni):
    options = {**SPEECH, "max_speech_tokens": 14}
    live, high = (omni.generate(HELLO, speech_quality=each, **options) for each in ("live", "high"))
    assert np.array_equal(live.audio, high.audio)


def test_live_has_no_step_at_a_seam(omni, monkeypatch):
    """A chunk is cut from a smooth preview, so a step is the next sample's distance from that preview's."""
    options = {**SPEECH, "max_new_tokens": 31, "max_speech_tokens": 75, "speech_quality": "live"}
    preview = VocoderStream.preview

    def steps():
        previews = []

        def recorded(stream, mel):
            previews.append(preview(stream, mel))
            return previews[-1]

        monkeypatch.setattr(VocoderStream, "preview", recorded)
        chunks = chunks_of(omni.stream(HELLO, **options))
        assert [len(each) for each in chunks[:5]] == [240 * frames for frames in (16, 20, 20, 20, 20)]
        unsent = (240 * frames for frames in (8, 12, 16, 20, 24))
        return np.array(
            [abs(a[0] - float(b[-n])) for a, b, n in zip(chunks[1:], previews, unsent, strict=False)]
        )

    faded = steps()
    monkeypatch.setattr(token2wav, "LIVE_FADE_SAMPLES", 0)
    assert faded.max() < 0.01 * steps().max()


@pytest.mark.parametrize("quality", ["fast", "live"])
def test_the_audio_does_not_depend_on_the_clock(omni, quality):
    options = {**SPEECH, "max_new_tokens": 25, "max_speech_tokens": 80, "speech_quality": quality}
    runs = []
    for slow in ("thinker", "talker", "dit"):
        with graph_calls(omni, slow, before=lambda *_: time.sleep(0.005)):
            runs.append(chunks_of(omni.stream(HELLO, **options)))
    assert all(np.array_equal(a, b) and np.array_equal(a, c) for a, b, c in zip(*runs, strict=True))


def test_fast_takes_nine_evaluations_and_stays_near(omni):
    options = {**SPEECH, "max_speech_tokens": 25}
    with graph_calls(omni, "dit") as calls:
        fast = omni.generate(HELLO, speech_quality="fast", **options)
        assert blocks(calls) == 2 * 9
        high = omni.generate(HELLO, **options)
        assert blocks(calls) == 2 * (9 + 36)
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
        request = stalled._request
        wait_until(lambda: request.waits_for_reader and request.chunks_sent >= 2)
        assert len(calls) == 2 * 3  # two chunks of 0.24 s
        assert sum(map(len, chunks_of(stalled))) == 100 * 480


@given(sizes=st.sets(st.integers(2, 40), min_size=1, max_size=5))
def test_chunks_grow_and_never_outgrow_what_has_gone_before(sizes):
    last = 0
    for each, following in pairwise(islice(chunks("high", sorted(sizes), 1, 24, None), 50)):
        assert each.end - each.start in sizes
        assert following.start == each.end - 1
        assert last <= following.start - each.start <= max(each.start, min(sizes) - 1)
        last = following.start - each.start
    assert last == max(sizes) - 1


@given(text_blocks=st.integers(0, 30), look_ahead=st.integers(0, 2))
def test_live_changes_solver_once_and_asks_only_about_text_already_spoken(text_blocks, look_ahead):
    seen = []

    def text_covers(blocks):
        assert blocks <= (seen[-1].end if seen else 0)
        return blocks <= text_blocks

    for each in islice(chunks("live", [3, 4, 8], look_ahead, 24, text_covers), 40):
        seen.append(each)
    rough = [each for each in seen if each.solver is EULER]
    assert [each.end for each in rough] == list(range(1, text_blocks + 3))
    assert all(each.solver is RUNGE_KUTTA for each in seen[len(rough) :])
    assert all(a.end < b.end and b.start <= max(0, a.end - look_ahead) for a, b in pairwise(seen))
