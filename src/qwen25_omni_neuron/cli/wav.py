"""Writes speech as 16-bit mono WAV."""

import os
import wave
from pathlib import Path

from qwen25_omni_neuron.engine.events import Samples
from qwen25_omni_neuron.errors import InputError


def check_writable(path: Path) -> None:
    """Called before the model runs, so that a mistyped path costs no reply."""
    writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not writable:
        raise InputError(
            f"Cannot write {path}. Name a file in a folder that exists and is writable.", code="cannot_write"
        )


def write_wav(path: Path, samples: Samples, sample_rate: int) -> None:
    try:
        with path.open("wb") as file, wave.open(file, "wb") as wav:
            wav.setparams((1, 2, sample_rate, len(samples), "NONE", ""))
            wav.writeframes((samples * 32767).round().astype("<i2").tobytes())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.", code="cannot_write") from error
