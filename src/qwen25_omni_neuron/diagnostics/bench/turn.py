"""Voice to voice: a spoken follow-up through the engine, timed until its reply's first sound."""

from typing import Any

import numpy as np

from qwen25_omni_neuron.api.omni import Omni
from qwen25_omni_neuron.diagnostics.bench.plan import Bench, default_voice
from qwen25_omni_neuron.diagnostics.bench.report import BenchReport, TurnTiming
from qwen25_omni_neuron.diagnostics.bench.requests import SPOKEN_TOKENS, WARM_UP_CODES
from qwen25_omni_neuron.diagnostics.turn_taking import (
    CLIP_SECONDS,
    CONFIRM_SECONDS,
    START_SECONDS,
    ready_seconds,
    voice_to_voice_seconds,
)
from qwen25_omni_neuron.engine.outputs import Reply
from qwen25_omni_neuron.inputs.audio.reading import SAMPLE_RATE

CONTEXT = 512  # holds both turns and their replies


def measure_turn(bench: Bench, report: BenchReport) -> None:
    """Times the second of two spoken turns. The first warms up, and leaves its rows in the cache."""
    with bench.model() as model, Omni(model) as omni:
        if model.settings.max_model_len < CONTEXT:
            report.notes.append(f"The turn section is left out, because it needs a context of {CONTEXT}.")
            return
        voice, opening = default_voice(model), _spoken_turn(seed=0)
        answer = {"role": "assistant", "content": _answer(omni, [opening], voice).text}
        bench.progress.say("Timing a spoken turn ...")
        reply = _answer(omni, [opening, answer, _spoken_turn(seed=1)], voice)
    first_audio = reply.timings.get("first_audio")
    if first_audio is None:
        report.notes.append("The turn section is left out, because its reply was too short to speak.")
        return
    report.turn = TurnTiming(
        clip_seconds=CLIP_SECONDS,
        new_tokens=reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens,
        cached_tokens=reply.usage.prompt_tokens_details.cached_tokens,
        first_audio=first_audio,
        ready=ready_seconds(first_audio),
        voice_to_voice=voice_to_voice_seconds(first_audio),
    )
    report.notes.append(
        f"A live reply starts {START_SECONDS * 1000:.0f} ms into the user's silence. Once ready, it is held "
        f"until silence_duration_ms has passed, by default {CONFIRM_SECONDS * 1000:.0f} ms in whole windows. "
        "The server's own work, the network and the player are not counted."
    )


def _spoken_turn(seed: int) -> dict[str, Any]:
    """A user message of noise, which costs as much as speech. A new seed misses the media cache."""
    samples = np.random.default_rng(seed).uniform(-0.1, 0.1, CLIP_SECONDS * SAMPLE_RATE).astype(np.float32)
    return {"role": "user", "content": [{"type": "audio", "audio": samples}]}


def _answer(omni: Omni, messages: list[dict[str, Any]], voice: str | None) -> Reply:
    limits: dict[str, Any] = {"max_new_tokens": SPOKEN_TOKENS, "max_speech_tokens": WARM_UP_CODES}
    *_, reply = omni.stream(messages, voice=voice, speech_quality="live", seed=0, **limits)
    assert isinstance(reply, Reply)
    return reply
