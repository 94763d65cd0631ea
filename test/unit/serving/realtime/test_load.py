"""Many sessions at once, some of which are cut at random."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from qwen25_omni_neuron.serving.realtime.session import Session
from support.realtime import PUSH_TO_TALK, RATE, realtime_call, sound_of, text_of
from support.serving import drop, open_sessions, socket_of
from support.spying import is_idle, live_instances, wait_until

pytestmark = pytest.mark.slow

SESSIONS, DROPPED, ROUNDS = 32, 12, 4
# The events after which a connection may be cut.
MOMENTS = (
    "input_audio_buffer.committed",
    "response.created",
    "response.output_audio_transcript.delta",
    "response.output_audio.delta",
)


def converse(server, number, cut_after=None, together=None):
    """One spoken turn, with a clip and a seed of its own. Returns the reply's text and sound."""
    clip = np.random.default_rng(number).integers(-9000, 9000, RATE // 2, "<i2")
    with realtime_call(server, audio=PUSH_TO_TALK, seed=number, max_speech_tokens=6) as call:
        call.play(clip, piece=960)
        if together:
            together.wait()
        call.send("input_audio_buffer.commit")
        call.send("response.create")
        events = call.until(cut_after or "response.done")
        if cut_after:
            return drop(socket_of(call))
    return text_of(events), np.frombuffer(sound_of(events), "<i2").astype(int)


def test_32_sessions_stay_apart_and_leave_nothing_behind(server):
    service, chance, resident = server.service, random.Random(0), []
    alone = [converse(server, number) for number in range(SESSIONS)]
    assert len({sound.tobytes() for _, sound in alone}) == SESSIONS

    for _ in range(ROUNDS):
        cuts = {number: chance.choice(MOMENTS) for number in chance.sample(range(SESSIONS), DROPPED)}
        together = threading.Barrier(SESSIONS, timeout=120)
        with ThreadPoolExecutor(SESSIONS) as clients:
            replies = [clients.submit(converse, server, n, cuts.get(n), together) for n in range(SESSIONS)]
        for number, reply in enumerate(replies):
            if (result := reply.result()) is not None:
                assert result[0] == alone[number][0]
                # A batch adds in another order, which can round a sample the other way.
                np.testing.assert_allclose(result[1], alone[number][1], rtol=0, atol=1)
        wait_until(
            lambda: not open_sessions(service) and not service.admission.demand and is_idle(service.omni)
        )
        wait_until(lambda: not live_instances(Session))
        resident.append(psutil.Process().memory_info().rss >> 20)
    print("MiB after each round:", resident)
    assert resident[-1] - resident[1] < 32, resident
