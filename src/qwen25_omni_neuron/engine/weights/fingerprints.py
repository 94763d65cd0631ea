"""The fingerprint that ties a saved embedding to the encoder that made it."""

import hashlib
import json

import torch

from qwen25_omni_neuron.checkpoint.source import Checkpoint
from qwen25_omni_neuron.components.audio.weights import UNUSED_TENSORS

_PREFIXES = {"vision": "thinker.visual.", "audio": "thinker.audio_tower."}
# The settings that change an encoder's output and show in no tensor's shape.
_SETTINGS = {
    "vision": ("num_heads", "window_size", "fullatt_block_indexes"),
    "audio": ("encoder_attention_heads", "n_window"),
}


def fingerprint(source: Checkpoint, encoder: str) -> str:
    """Returns a digest of an encoder's weights and settings. Saved embeddings need it never to change."""
    config, tensors, prefix = source.config.of(encoder), source.tensors(), _PREFIXES[encoder]
    digest = hashlib.sha256(json.dumps([getattr(config, name) for name in _SETTINGS[encoder]]).encode())
    for name, shape in sorted(tensors.shapes().shapes.items()):
        if name.startswith(prefix) and name not in UNUSED_TENSORS:
            digest.update(json.dumps([name.removeprefix(prefix), shape]).encode())
            # In bfloat16, so that the same weights saved in either dtype agree.
            digest.update(tensors.read(name, *shape).bfloat16().contiguous().view(torch.int16).numpy().data)
    return digest.hexdigest()
