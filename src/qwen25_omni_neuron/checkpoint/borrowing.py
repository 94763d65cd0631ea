"""Takes what `save_pretrained` leaves out of a fine-tune from the checkpoint that was compiled."""

import os
from dataclasses import replace
from pathlib import Path

from qwen25_omni_neuron.checkpoint import tensors
from qwen25_omni_neuron.checkpoint.source import DIT_FREQUENCIES, Checkpoint, Origin, open_origin
from qwen25_omni_neuron.checkpoint.voices import VOICES_FILE
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.progress import Progress


def voices_folder(checkpoint: Checkpoint, origin: Origin) -> Path:
    """The folder to read the voices from: the checkpoint's own if it has any, or else the origin's."""
    if (checkpoint.folder / VOICES_FILE).exists():
        return checkpoint.folder
    try:
        original = open_origin(origin, weights=False)
        original.fetch(VOICES_FILE)
    except InputError as error:
        raise InputError(
            f"{checkpoint.name} has no {VOICES_FILE}, and {origin.name}, which was compiled, is out of "
            "reach. Copy that file from the original checkpoint, or ask for text alone.",
            code="missing_file",
        ) from error
    return original.folder


def with_dit_frequencies(checkpoint: Checkpoint, origin: Origin, progress: Progress) -> Checkpoint:
    """The checkpoint, with the origin's rotary frequencies for the DiT if it stores none itself."""
    if DIT_FREQUENCIES in tensors.TensorFiles(checkpoint.folder).shapes().shapes:
        return checkpoint
    try:
        return replace(checkpoint, dit_frequencies=_stored_frequencies(open_origin(origin, weights=False)))
    except InputError:
        progress.warn(
            f"{checkpoint.name} lacks the DiT's rotary frequencies, and those of {origin.name} cannot be "
            "read. They are computed instead, which changes the waveform very slightly."
        )
        return checkpoint


def _stored_frequencies(original: Checkpoint) -> tuple[float, ...] | None:
    # Only the shard that holds them is fetched, since this host may need no other.
    original.fetch(tensors.SINGLE_FILE, tensors.INDEX_FILE)
    file = original.folder / tensors.SINGLE_FILE
    shard = file if file.exists() else tensors.read_index(original.folder).get(DIT_FREQUENCIES)
    if shard is None:
        return None
    original.fetch(os.path.relpath(shard, original.folder))
    if DIT_FREQUENCIES not in tensors.read_header(shard):
        return None
    return tuple(tensors.read_tensor(shard, DIT_FREQUENCIES).tolist())
