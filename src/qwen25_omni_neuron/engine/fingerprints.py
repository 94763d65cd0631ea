"""Tells whether an embedding came from the loaded encoder. Saved files need this never to change."""

import hashlib
import json
import threading

import torch

from qwen25_omni_neuron.checkpoint.source import Checkpoint
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.inputs.embeddings.file import refused
from qwen25_omni_neuron.inputs.types import Encoded

_PREFIXES = {"vision": "thinker.visual.", "audio": "thinker.audio_tower."}
_UNREAD = "thinker.audio_tower.audio_bos_eos_token.weight"
# The settings that change an encoder's output and show in no tensor's shape.
_SETTINGS = {
    "vision": ("num_heads", "window_size", "fullatt_block_indexes"),
    "audio": ("encoder_attention_heads", "n_window"),
}


class Fingerprints:
    """Reads an encoder's weights once, when its fingerprint is first needed."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._known: dict[str, str] = {}
        self._reading = threading.Lock()

    def of(self, encoder: str) -> str:
        with self._reading:
            if encoder not in self._known:
                self._known[encoder] = fingerprint(self._model.source(encoder), encoder)
            return self._known[encoder]

    def check(self, given: Encoded, encoder: str) -> None:
        if given.fingerprint != self.of(encoder):
            raise refused(given.name, f"was made by another model's {encoder} encoder, or with another LoRA")


def fingerprint(source: Checkpoint, encoder: str) -> str:
    config, tensors, prefix = source.config.of(encoder), source.tensors(), _PREFIXES[encoder]
    digest = hashlib.sha256(json.dumps([getattr(config, name) for name in _SETTINGS[encoder]]).encode())
    for name, shape in sorted(tensors.shapes().shapes.items()):
        if name.startswith(prefix) and name != _UNREAD:
            digest.update(json.dumps([name.removeprefix(prefix), shape]).encode())
            # In bfloat16, so that the same weights saved in either dtype agree.
            digest.update(tensors.read(name, *shape).bfloat16().contiguous().view(torch.int16).numpy().data)
    return digest.hexdigest()
