"""Output files."""

import os
from pathlib import Path

from qwen25_omni_neuron.errors import InputError


def check_writable(path: Path) -> None:
    """Called before the model runs, so that a mistyped path costs no result."""
    writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not writable:
        raise InputError(
            f"Cannot write {path}. Name a file in a folder that exists and is writable.", code="cannot_write"
        )
