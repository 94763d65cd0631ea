"""The small trained model that some tests fetch."""

import pytest
from huggingface_hub import snapshot_download

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def require_chat_model():
    try:
        snapshot_download(CHAT_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"the hub did not deliver {CHAT_MODEL}: {type(error).__name__}")
