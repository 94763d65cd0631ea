"""Plays several streams in real time, and records when each starts and where it has gaps."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from qwen25_omni_neuron.api.omni import Omni
from qwen25_omni_neuron.components.settings import SPEECH_COMPONENTS
from qwen25_omni_neuron.diagnostics.bench.plan import QUESTIONS, Bench, default_voice
from qwen25_omni_neuron.diagnostics.bench.report import BenchReport, Playback
from qwen25_omni_neuron.diagnostics.bench.requests import spoken_options, warm_up
from qwen25_omni_neuron.diagnostics.player import gaps_between
from qwen25_omni_neuron.engine.outputs import AudioChunk


def measure_voices(bench: Bench, report: BenchReport) -> None:
    """Reports on each stream. They arrive at random within one speech's length, so that all overlap."""
    plan, draws = bench.plan, random.Random(0)
    count = plan.voices or 1
    arrivals = sorted([0.0, *(draws.uniform(0, plan.speech_seconds) for _ in range(count - 1))])
    # The model closes first, so that after Ctrl-C no thread waits for the rest of its speech.
    with ThreadPoolExecutor(count) as listeners, bench.model() as model, Omni(model) as omni:
        model.require(*SPEECH_COMPONENTS)
        options = spoken_options(plan, default_voice(model))
        warm_up(omni, options)
        bench.progress.say("Playing the streams ...")
        began, listening = time.perf_counter(), []
        for number, arrival in enumerate(arrivals):
            time.sleep(max(0, began + arrival - time.perf_counter()))
            question = f"{number}. {QUESTIONS[number % len(QUESTIONS)]}"
            listening.append(listeners.submit(_listen, omni, question, options, arrival))
        report.voices = [each.result() for each in listening]
    gapless = sum(not each.gaps for each in report.voices)
    report.notes.append(
        f"Of {count} streams at {plan.speech_quality} quality, {gapless} never ran dry. "
        "A player that waits until the gapless start hears no gap."
    )
    if (slots := model.settings.max_num_seqs) < count:
        report.notes.append(f"--max-num-seqs is {slots}, so some streams may have waited for a slot.")


def _listen(omni: Omni, question: str, options: dict[str, Any], arrival: float) -> Playback:
    began = time.perf_counter()
    chunks = [
        (time.perf_counter() - began, len(event.audio) / event.sample_rate)
        for event in omni.stream([{"role": "user", "content": question}], seed=0, **options)
        if isinstance(event, AudioChunk)
    ]
    return play(arrival, chunks)


def play(arrival: float, chunks: Sequence[tuple[float, float]]) -> Playback:
    """Plays chunks from the moment that the first comes. Each is (seconds since `arrival`, length)."""
    first_audio = chunks[0][0] if chunks else None
    gaps = gaps_between(chunks)
    return Playback(
        arrival=arrival,
        speech_seconds=sum(seconds for _, seconds in chunks),
        first_audio=first_audio,
        gapless_start=None if first_audio is None else first_audio + sum(gaps),
        gaps=gaps,
    )
