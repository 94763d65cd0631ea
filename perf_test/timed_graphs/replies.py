"""Makes the projection's replies against the real clock, with each graph asleep for its time."""

import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
from PIL import Image
from sleeping import SleepingVocoder, blank_weights, busy_seconds, sleeping

from qwen25_omni_neuron import AudioChunk, Omni, compile_model
from qwen25_omni_neuron.backends.cpu.backend import CpuBackend
from qwen25_omni_neuron.components.buckets import CODES_A_SECOND
from qwen25_omni_neuron.diagnostics.lower.projection.voices import CROWD, ROUNDS, arrivals
from qwen25_omni_neuron.diagnostics.player import gaps_between
from qwen25_omni_neuron.engine import core, model

LONE_REPLIES = 5
CARRIED_SETTINGS = ("max_model_len", "max_num_seqs", "dtype", "speech_dtype", "buckets")

Figures = Iterator[tuple[str, float, float | None]]  # a name, what was measured, and what is projected
_numbers = itertools.count()


def measure(standin: Path, lowered: dict[str, Any], scratch: Path) -> Figures:
    """Measures each figure that `lowered` projects for text, and for `live` replies of 30 tokens."""
    projection, log = lowered["projection"], scratch / "calls"
    with _asleep(standin, lowered, scratch, log) as omni:
        yield from _text(omni, projection, lowered["settings"]["max_num_seqs"])
        yield from _voices(omni, projection, log)


@contextmanager
def _asleep(standin: Path, lowered: dict[str, Any], scratch: Path, log: Path) -> Iterator[Omni]:
    assumed, load = lowered["projection"]["assumptions"], CpuBackend.load

    def load_asleep(backend: CpuBackend, spec: Any, _: object, *rest: Any) -> Any:
        # The handover and the engine's time are real here.
        seconds = {
            call["bucket"]: (call["seconds"][0] - call["parts"]["handover"][0], call["parts"]["change"][0])
            for call in lowered["projection"]["calls"]
            if call["component"] == spec.component
        }
        return load(backend, sleeping(spec, seconds, log), blank_weights, *rest)

    settings = {name: lowered["settings"][name] for name in CARRIED_SETTINGS}
    ranks = 4 if lowered["settings"]["backend"] == "neuron-native" else 1
    settings |= {"backend": "cpu", "tensor_parallel_size": ranks}
    folder = compile_model(standin, scratch / "compiled", progress=False, **settings)
    with (
        patch.object(CpuBackend, "load", load_asleep),
        patch.object(model, "Vocoder", partial(SleepingVocoder, assumed["vocoder_core_seconds"][0])),
        patch.object(core, "free_cores", lambda _: assumed["host_cores"][0]),
        Omni.load(folder, preload=True, progress=False) as omni,
    ):
        omni._prompt = lambda prompt, _: prompt  # made before the clock starts, as the projection has it
        yield omni


def _text(omni: Omni, projection: dict[str, Any], slots: int) -> Figures:
    assumed, projected = projection["assumptions"], projection["throughput"]
    crowd, tokens = assumed["requests_a_slot"] * slots, assumed["text_tokens"]

    def seconds(requests: int, prompt_tokens: int, reply_tokens: int, media: Any = lambda: []) -> float:
        """The time that so many requests take, if they all arrive at once."""
        prompts = [_prompt(omni, prompt_tokens, media()) for _ in range(requests)]
        jobs = [partial(omni.generate, each, max_new_tokens=reply_tokens) for each in prompts]
        return _run(jobs, [0] * requests)[1]

    def lone(prompt_tokens: int, reply_tokens: int) -> float:
        return median(seconds(1, prompt_tokens, reply_tokens) for _ in range(LONE_REPLIES))

    short, draws = assumed["prompt_tokens"], np.random.default_rng(0)
    alone = (tokens - 1) / (lone(short, tokens) - lone(short, 1))
    yield "text tokens a second, alone", alone, projected["tokens_a_second_alone"][0]
    together = crowd * tokens / seconds(crowd, short, tokens)
    yield "text tokens a second, at full load", together, projected["tokens_a_second_at_full_load"][0]
    for length, (best, _) in projected["first_token_seconds"].items():
        yield f"first token after {int(length):,} tokens, ms", 1e3 * lone(int(length), 1), 1e3 * best

    def picture() -> list[dict[str, Any]]:
        pixels = draws.integers(256, size=(*assumed["picture"][::-1], 3), dtype=np.uint8)
        return [{"type": "image", "image": Image.fromarray(pixels)}]

    def piece() -> list[dict[str, Any]]:
        samples = draws.uniform(-0.1, 0.1, 16000 * assumed["piece_seconds"])
        return [{"type": "audio", "audio": samples.astype(np.float32)}]

    batch = partial(seconds, crowd, assumed["media_prompt_tokens"], assumed["media_reply_tokens"])
    yield "pictures an hour", crowd * 3600 / batch(picture), projected["pictures_an_hour"][0]
    hours = crowd * assumed["piece_seconds"] / batch(piece)
    yield "hours of sound transcribed an hour", hours, projected["hours_of_sound_an_hour"][0]


def _voices(omni: Omni, projection: dict[str, Any], log: Path) -> Figures:
    assumed = projection["assumptions"]
    kind = {"quality": "live", "reply_tokens": assumed["reply_tokens"], "streamed": True}
    projected = next(each for each in projection["speech"] if each.items() >= kind.items())

    def play(times: list[float]) -> tuple[list[list[tuple[float, float]]], float]:
        prompts = [_prompt(omni, assumed["prompt_tokens"], []) for _ in times]
        return _run([partial(_listen, omni, assumed, each) for each in prompts], times)

    streams = [play([0])[0][0] for _ in range(1 + LONE_REPLIES)][1:]  # the first warms up
    first, end = (median(chunks[at][0] for chunks in streams) for at in (0, -1))
    yield "first audio, ms", 1e3 * first, 1e3 * projected["first_audio_seconds"]["total"][0]
    yield "its worst gaps, ms", 1e3 * _worst_gaps(streams), None
    yield "real-time factor", end / assumed["speech_seconds"], projected["real_time_factor"]["total"][0]

    for count in (4, 6):
        streams, _ = play(arrivals(count, ROUNDS))
        starts = [chunks[0][0] for chunks in streams]
        yield f"{count} voices: the median start, ms", 1e3 * median(starts), None
        yield f"{count} voices: the latest start, ms", 1e3 * max(starts), None
        yield f"{count} voices: their worst gaps, ms", 1e3 * _worst_gaps(streams), None

    times, began = arrivals(CROWD, rounds=1), time.perf_counter()
    streams, seconds = play([each - times[0] for each in times])
    voices = sum(length for chunks in streams for _, length in chunks) / seconds
    yield "voices at full load", voices, projected["load"]["speech_seconds_a_second"][0]
    yield "their worst gaps, ms", 1e3 * _worst_gaps(streams), None
    yield "the device idles among them, %", 100 * (1 - busy_seconds(log, began) / seconds), None


def _worst_gaps(streams: list[list[tuple[float, float]]]) -> float:
    return max(sum(gaps_between(chunks)) for chunks in streams)


def _prompt(omni: Omni, tokens: int, media: list[dict[str, Any]]) -> Any:
    """A prompt of so many tokens beside its media, which begins like no other."""

    def of(*parts: Any) -> list[dict[str, Any]]:
        return [{"role": "system", "content": number}, {"role": "user", "content": list(parts)}]

    number = f"{next(_numbers):03}"
    spare = tokens - omni.count(of({"type": "text", "text": "7"}), max_new_tokens=1).prompt_tokens
    digits = {"type": "text", "text": "7" * (1 + spare)}  # each is a token
    return omni.engine.model.prompts.build(of(*media, digits), max_new_tokens=1)


def _run(jobs: list[Callable[[], Any]], times: list[float]) -> tuple[list[Any], float]:
    """Starts each job at its time. Returns their results, and when the last ended."""
    with ThreadPoolExecutor(len(jobs)) as clients:
        began, running = time.perf_counter(), []
        for job, start in zip(jobs, times, strict=True):
            time.sleep(max(0, began + start - time.perf_counter()))
            running.append(clients.submit(job))
        return [each.result() for each in running], time.perf_counter() - began


def _listen(omni: Omni, assumed: dict[str, Any], prompt: Any) -> list[tuple[float, float]]:
    """Asks for the projection's spoken reply. Returns when each chunk came, and its length."""
    began = time.perf_counter()
    events = omni.stream(
        prompt,
        voice="Chelsie",
        speech_quality="live",
        seed=0,
        max_new_tokens=assumed["reply_tokens"] + 1,
        max_speech_tokens=CODES_A_SECOND * assumed["speech_seconds"] + 1,
    )
    chunks = (each for each in events if isinstance(each, AudioChunk))
    return [(time.perf_counter() - began, len(each.audio) / each.sample_rate) for each in chunks]
