"""Real speech for the judge of `verify --listen`: Piper's voices, ways to damage them, and Whisper's ear."""

import os
import zlib
from functools import cache

import numpy as np
import soxr
import torch
from huggingface_hub import hf_hub_download
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.diagnostics.verify.speech.cases import Utterance
from qwen25_omni_neuron.engine.stages.passages import PASSAGE_SECONDS
from qwen25_omni_neuron.inputs.script.sentences import split_text
from qwen25_omni_neuron.transcription.pieces import split_at_pauses

CHUNK = 12 * 480  # a block of the DiT, which is 0.24 s
WHISPER_RATE, WHISPER_SECONDS = 16000, 30


@cache
def _load(name):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime
    from piper import PiperVoice

    region, speaker, quality = name.split("-")
    path = f"en/{region}/{speaker}/{quality}/{name}.onnx"
    files = [hf_hub_download("rhasspy/piper-voices", each) for each in (path, f"{path}.json")]
    return PiperVoice.load(*files), files[0], onnxruntime


def voice(name, first_seed=0):
    """Returns `read(text, seed)` for an English voice. The same arguments give the same sound."""

    @cache
    def read(text, seed):
        piper, file, onnxruntime = _load(name)
        # The model draws its own noise, from the seed that held when its session was made.
        onnxruntime.set_seed(first_seed + seed + 1)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        piper.session = onnxruntime.InferenceSession(file, options)
        samples = np.concatenate([chunk.audio_float_array for chunk in piper.synthesize(text)])
        return soxr.resample(samples / 2, piper.config.sample_rate, SAMPLE_RATE)

    return read


def speaker(read, damage=None):
    """Makes a speaker of `read(text, seed)`. `damage` turns its passages' sounds into one sound."""

    def speak(_case, _language, text, seed):
        passages = [read(each, seed) for each in split_text(text, PASSAGE_SECONDS, 10_000)]
        random = np.random.default_rng([seed, zlib.crc32(text.encode())])
        sound = damage(passages, random) if damage else np.concatenate(passages)
        return Utterance(text, sound.astype(np.float32), len(passages))

    return speak


def dropped_chunks(every):
    def damage(passages, random):
        chunks, first = _chunks(passages, CHUNK), random.integers(every)
        return np.concatenate([each for index, each in enumerate(chunks) if index % every != first])

    return damage


def repeated_chunks(every, blocks=4):
    def damage(passages, random):
        chunks, first = _chunks(passages, blocks * CHUNK), random.integers(every)
        return np.concatenate([np.tile(each, 1 + (i % every == first)) for i, each in enumerate(chunks)])

    return damage


def noise(snr_db):
    def damage(passages, random):
        sound = np.concatenate(passages)
        return sound + random.normal(0, sound.std() * 10 ** (-snr_db / 20), len(sound))

    return damage


def cut_short(lost):
    def damage(passages, _random):
        sound = np.concatenate(passages)
        return sound[: round((1 - lost) * len(sound))]

    return damage


def lost_passage(passages, _random):
    return np.concatenate(passages[:-1])


def _chunks(passages, size):
    sound = np.concatenate(passages)
    return np.split(sound, range(size, len(sound), size))


def whisper(size):
    """Makes an ear of openai/whisper-SIZE."""
    processor = WhisperProcessor.from_pretrained(f"openai/whisper-{size}")
    model = WhisperForConditionalGeneration.from_pretrained(f"openai/whisper-{size}")

    @torch.no_grad()
    def hear_piece(samples, code):
        inputs = processor(
            samples, sampling_rate=WHISPER_RATE, return_tensors="pt", return_attention_mask=True
        )
        most = 8 * len(samples) // WHISPER_RATE + 8
        ids = model.generate(**inputs, language=code, max_new_tokens=most)
        return processor.decode(ids[0], skip_special_tokens=True)

    def hear(sound, language):
        samples = soxr.resample(sound, SAMPLE_RATE, WHISPER_RATE)
        pieces = split_at_pauses([samples], WHISPER_SECONDS * WHISPER_RATE)
        return " ".join(hear_piece(each, language.code) for each in pieces)

    return hear
