"""The real configs, tensor lists and tokenizer, where a copy lies beside the checkout."""

from pathlib import Path

import pytest

_CHECKPOINTS = Path(__file__).resolve().parents[3] / "shared" / "checkpoints"


def real_checkpoint(size):
    """The folder for "7b" or "3b". Skips the calling test where it is absent."""
    if not (_CHECKPOINTS / size / "config.json").exists():
        pytest.skip("the real configs are not beside the checkout")
    return _CHECKPOINTS / size
