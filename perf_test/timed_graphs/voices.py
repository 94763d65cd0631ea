"""Plays `live` voices through the engine against the real clock, with each graph asleep for its time."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from sleeping import SleepingVocoder, blank_weights, busy_seconds, sleeping

from qwen25_omni_neuron import AudioChunk, Omni, compile_model
from qwen25_omni_neuron.backends.cpu.backend import CpuBackend
from qwen25_omni_neuron.components.buckets import CODES_A_SECOND
from qwen25_omni_neuron.diagnostics.player import gaps_between
from qwen25_omni_neuron.engine import core, model

SPEAKING = ["thinker", "talker", "dit"]
LONE_REPLIES = 7
CARRIED_SETTINGS = ("max_model_len", "max_num_seqs", "dtype", "speech_dtype", "buckets")


def measure(
    standin: Path, lowered: dict[str, Any], voices: int, ranks: bool, scratch: Path
) -> dict[str, float]:
    """Returns the figures of lone replies, and of so many that arrive within the length of one."""
    projection, log = lowered["projection"], scratch / "calls"
    assumed, load = projection["assumptions"], CpuBackend.load

    def load_asleep(backend: CpuBackend, spec: Any, _: object, *rest: Any) -> Any:
        calls = (each for each in projection["calls"] if each["component"] == spec.component)
        asleep = sleeping(spec, {each["bucket"]: each["seconds"][0] for each in calls}, log)
        return load(backend, asleep, blank_weights, *rest)

    settings = {name: lowered["settings"][name] for name in CARRIED_SETTINGS}
    settings |= {"backend": "cpu", "tensor_parallel_size": 4 if ranks else 1, "components": SPEAKING}
    folder = compile_model(standin, scratch / "compiled", progress=False, **settings)
    with (
        patch.object(CpuBackend, "load", load_asleep),
        patch.object(model, "Vocoder", partial(SleepingVocoder, assumed["vocoder_core_seconds"][0])),
        patch.object(core, "free_cores", lambda _: assumed["host_cores"][0]),
        Omni.load(folder, preload=True, progress=False) as omni,
    ):
        listen = partial(_listen, omni, assumed)
        listen(0)  # warms up
        alone = [_play(listen, [0.0], log) for _ in range(LONE_REPLIES)]
        draws = random.Random(0)
        later = (draws.uniform(0, assumed["speech_seconds"]) for _ in range(voices - 1))
        crowd = _play(listen, sorted([0.0, *later]), log)
    projected = next(
        each
        for each in projection["speech"]
        if (each["quality"], each["reply_tokens"], each["streamed"])
        == ("live", assumed["reply_tokens"], True)
    )
    lone = {name: median(each[name] for each in alone) for name in alone[0]}
    ratio = lone["first audio, ms"] / 1e3 / projected["first_audio_seconds"]["total"][0]
    return {
        **{f"alone: {name}": value for name, value in lone.items()},
        "alone: first audio against the projection": ratio,
        **{f"{voices} voices: {name}": value for name, value in crowd.items()},
    }


def _play(listen: Any, arrivals: list[float], log: Path) -> dict[str, float]:
    with ThreadPoolExecutor(len(arrivals)) as listeners:
        began, playing = time.perf_counter(), []
        for arrival in arrivals:
            time.sleep(max(0, began + arrival - time.perf_counter()))
            playing.append(listeners.submit(listen, arrival + began))
        streams = [each.result() for each in playing]
    seconds = time.perf_counter() - began
    return {
        "first audio, ms": 1e3 * median(chunks[0][0] for chunks in streams),
        "worst gaps, ms": 1e3 * max(sum(gaps_between(chunks)) for chunks in streams),
        "seconds of speech a second": sum(length for chunks in streams for _, length in chunks) / seconds,
        "the device idles, %": 100 * (1 - busy_seconds(log, began) / seconds),
    }


def _listen(omni: Omni, assumed: dict[str, Any], number: float) -> list[tuple[float, float]]:
    """Asks a new question for the projection's reply. Returns when each chunk came, and its length."""
    began = time.perf_counter()
    events = omni.stream(
        [{"role": "user", "content": f"{number:020.9f}. Tides: explain them at length."}],
        voice="Chelsie",
        speech_quality="live",
        seed=0,
        max_new_tokens=assumed["reply_tokens"] + 1,
        max_speech_tokens=CODES_A_SECOND * assumed["speech_seconds"] + 1,
    )
    chunks = (each for each in events if isinstance(each, AudioChunk))
    return [(time.perf_counter() - began, len(each.audio) / each.sample_rate) for each in chunks]
