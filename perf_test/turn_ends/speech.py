"""Piper's voices, reading sentences whole and broken off. The sentences are model-written."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr
from huggingface_hub import hf_hub_download

from qwen25_omni_neuron.serving.realtime.formats import FORMATS

FORMAT = FORMATS["audio/pcm"]
VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
LEAD_SECONDS, TAIL_SECONDS = 0.5, 9
PEAK, QUIET, NOISE = 0.5, 0.005, 3e-4  # speech ends at its last sample above QUIET


class Utterance(NamedTuple):
    """A sentence between two silences, over a quiet room's noise."""

    sound: bytes
    speech_ms: int  # where the speech ends


def sentences_of(name: str) -> tuple[list[Utterance], list[Utterance]]:
    """Returns a voice's whole sentences, and its broken-off ones."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime
    from piper import PiperVoice

    onnxruntime.set_seed(0)
    region, speaker, quality = name.split("-")
    path = f"en/{region}/{speaker}/{quality}/{name}.onnx"
    voice = PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", each) for each in (path, f"{path}.json"))
    )
    random, rate = np.random.default_rng(0), FORMAT.rate

    def say(text: str) -> Utterance:
        samples = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text)])
        samples = PEAK * soxr.resample(samples, voice.config.sample_rate, rate)
        speech = np.pad(samples[: np.flatnonzero(abs(samples) > QUIET)[-1]], (int(LEAD_SECONDS * rate), 0))
        sound = np.pad(speech, (0, TAIL_SECONDS * rate))
        sound = (sound + random.normal(0, NOISE, len(sound))) * 32767
        return Utterance(FORMAT.encode(sound.astype(np.int16)), 1000 * len(speech) // rate)

    halves = [
        line.split(" | ") for line in Path(__file__).with_name("sentences.txt").read_text().splitlines()
    ]
    return [say(" ".join(each)) for each in halves], [say(first) for first, _ in halves]
