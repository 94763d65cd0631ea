"""`bench` and `lower` may not import the server, so this holds their copy of its waits to its own."""

import math

from qwen25_omni_neuron.diagnostics.turn_taking import CONFIRM_SECONDS, FINISHED_SECONDS, START_SECONDS
from qwen25_omni_neuron.serving.realtime.audio_settings import TurnDetection
from qwen25_omni_neuron.serving.realtime.listening import TAIL_MS
from qwen25_omni_neuron.serving.realtime.voice_activity import WINDOW_MS


def test_the_waits_are_the_servers_in_whole_windows():
    waits = TAIL_MS, TurnDetection().silence_duration_ms, TurnDetection().silence_after(1)
    assert [math.ceil(ms / WINDOW_MS) * WINDOW_MS / 1000 for ms in waits] == [
        START_SECONDS,
        CONFIRM_SECONDS,
        FINISHED_SECONDS,
    ]
