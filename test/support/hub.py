"""The small trained models that some tests use."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Smart Turn, as `make test` takes it from its makers' wheel. No test's server asks the hub for it.
SMART_TURN = Path(__file__).parents[2] / "build/pipecat/pipecat/audio/turn/smart_turn/data"
TURN_MODEL = str(SMART_TURN) if SMART_TURN.is_dir() else "none"


def require_smart_turn():
    if not SMART_TURN.is_dir():
        pytest.skip("Smart Turn is not in build/pipecat. `make test` puts it there.")


def require_chat_model():
    try:
        snapshot_download(CHAT_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"the hub did not deliver {CHAT_MODEL}: {type(error).__name__}")
