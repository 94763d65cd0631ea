"""Measures an item that comes already encoded."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qwen25_omni_neuron.inputs.embeddings.file import Embedding, check_embedding, read_embedding, refused
from qwen25_omni_neuron.inputs.messages.parsing import Item
from qwen25_omni_neuron.inputs.prompt.layout import Extent
from qwen25_omni_neuron.inputs.prompt.media import Measured
from qwen25_omni_neuron.inputs.sources.opening import open_file
from qwen25_omni_neuron.inputs.types import Encoded, encoder_of


def measure_embedded(item: Item, width: int, use_audio_in_video: bool) -> Measured:
    """A video's sound follows `use_audio_in_video`, as it would in the video itself."""
    embedding = _open(item)
    check_embedding(embedding, item.name, item.modality, width)
    modalities, warnings = [item.modality], []
    if item.modality == "video":
        has_sound = "audio" in embedding.tensors
        if has_sound and use_audio_in_video:
            modalities.append("audio")
        elif has_sound:
            warnings.append(
                f"The sound of the {item.name} is not used. Set use_audio_in_video to include it."
            )
        elif use_audio_in_video:
            warnings.append(f"The {item.name} was encoded without sound, so only its pictures are used.")
    sound_tokens = len(embedding.tensors["audio"]) if "audio" in modalities else 0
    extent = Extent(item.modality, embedding.grid, embedding.seconds_per_pair, sound_tokens)
    makers: Any = {each: partial(_encoded, embedding, encoder_of(each), item.name) for each in modalities}
    return Measured(extent, makers, tuple(warnings))


def _open(item: Item) -> Embedding:
    if isinstance(item.source, Embedding):
        return item.source
    if isinstance(item.source, Tensor | np.ndarray | list | tuple | dict):
        cause = f"is a bare {type(item.source).__name__}, which names neither its grid nor its encoder"
        raise refused(item.name, cause, "Give what `Omni.encode` returns, or its file")
    with open_file(item) as file:
        return read_embedding(file, item.name)


def _encoded(embedding: Embedding, encoder: str, name: str) -> Encoded:
    # A copy, since the caller may change its tensor while the request waits.
    values = embedding.tensors[encoder].detach().to("cpu", torch.float32, copy=True)
    return Encoded(values, embedding.fingerprints[encoder], name)
