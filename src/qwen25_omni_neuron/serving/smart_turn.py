"""Smart Turn, the model that detects whether a speaker has finished.

The pipecat-ai wheel has the model's file too, in pipecat/audio/turn/smart_turn/data.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soxr
from huggingface_hub import hf_hub_download
from transformers import WhisperFeatureExtractor

from qwen25_omni_neuron.components.vocoder.threads import use_one_thread
from qwen25_omni_neuron.engine.outputs import Samples
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.config import NO_TURN_MODEL, TURN_MODEL
from qwen25_omni_neuron.serving.onnx import open_onnx

FILE = "smart-turn-v3.2-cpu.onnx"
HEARD_SECONDS, RATE = 8, 16000

# Several threads, so that sessions which pause together do not wait in one line.
_THREADS = ThreadPoolExecutor(8, "smart-turn", initializer=use_one_thread)


class SmartTurn:
    """One copy of the model, which all sessions share."""

    def __init__(self, source: str) -> None:
        """`source` is the model's file, its folder, or a name on the hub."""
        path = Path(source if Path(source).exists() else hf_hub_download(source, FILE))
        self._model = open_onnx(path / FILE if path.is_dir() else path)
        self._mels = WhisperFeatureExtractor(chunk_length=HEARD_SECONDS)
        self._chance(np.zeros(RATE, np.float32), RATE)  # a wrong file fails now, and not in a call

    def chance(self, samples: Samples, rate: int) -> asyncio.Future[float]:
        """Returns a future of the probability that the turn ending in these samples is over."""
        return asyncio.wrap_future(_THREADS.submit(self._chance, samples, rate))

    def _chance(self, samples: Samples, rate: int) -> float:
        heard = soxr.resample(samples, rate, RATE)[-HEARD_SECONDS * RATE :]
        padded = np.pad(heard, (HEARD_SECONDS * RATE - len(heard), 0))
        features = self._mels(padded, sampling_rate=RATE, do_normalize=True, return_tensors="np")
        return float(self._model.run(None, {"input_features": features["input_features"]})[0].item())


def load_smart_turn(source: str) -> SmartTurn | None:
    """Loads `--turn-model`. A server can start without the default, but not without one that was named."""
    if source == NO_TURN_MODEL:
        return None
    try:
        return SmartTurn(source)
    except Exception as error:  # the hub's client and ONNX Runtime each have errors of their own
        reason = str(error).strip().split("\n")[0]
        place = (
            source
            if Path(source).exists()
            else f"{source}, which is no folder here and did not come from the hub"
        )
        problem = f"Cannot load Smart Turn from {place} ({reason})"
        cure = f"Give --turn-model a folder that has {FILE}, or {NO_TURN_MODEL} to go without"
        if source != TURN_MODEL:
            raise InputError(f"{problem}. {cure}.", code="invalid_option", option="turn_model") from error
        log.warning("%s, so semantic_vad goes by silence alone. %s.", problem, cure)
        return None
