"""Decides which adapters a checkpoint runs with: the one beside its weights, and then the user's."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from qwen25_omni_neuron.checkpoint.digests import file_digest
from qwen25_omni_neuron.checkpoint.lora import Adapter
from qwen25_omni_neuron.checkpoint.lora_config import CONFIG_FILE
from qwen25_omni_neuron.checkpoint.lora_files import WEIGHTS_FILE, refuse_unread_weights
from qwen25_omni_neuron.checkpoint.source import Checkpoint, open_checkpoint
from qwen25_omni_neuron.checkpoint.tensors import weight_files
from qwen25_omni_neuron.errors import InputError

Warn = Callable[[str], None]
_IF_MERGED = "If it is merged into these weights already, move the adapter's files out of the folder."
_ROUNDING = 2**-6  # two steps of bfloat16, in which a merge may have been computed and stored


def adapted(checkpoint: Checkpoint, warn: Warn, given: Sequence[Adapter] = ()) -> Checkpoint:
    """Returns the checkpoint with the adapter that lies in its folder, if any, and `given` on top."""
    try:
        own = _own_adapter(checkpoint, warn, given)
    except InputError as error:
        raise InputError(
            f"{checkpoint.name} has an adapter beside its weights. {error} {_IF_MERGED}", code=error.code
        ) from error
    return replace(checkpoint, adapters=(*filter(None, [own]), *given))


def _own_adapter(checkpoint: Checkpoint, warn: Warn, given: Sequence[Adapter]) -> Adapter | None:
    missing = [name for name in (CONFIG_FILE, WEIGHTS_FILE) if not (checkpoint.folder / name).exists()]
    if len(missing) == 1:
        warn(
            f"{checkpoint.name} holds part of an adapter, which is not applied, because {missing[0]} is "
            f"missing. Add that file. {_IF_MERGED}"
        )
    if missing:
        return None
    if file_digest(checkpoint.folder / WEIGHTS_FILE) in (file_digest(a.folder / WEIGHTS_FILE) for a in given):
        return None  # it is applied once, as the user's
    adapter, shapes = Adapter(checkpoint.folder), checkpoint.tensors().shapes()
    refuse_unread_weights(adapter.folder, weight_files(adapter.folder))
    for part in adapter.parts:
        if any(name.startswith(f"{part}.") for name in shapes.shapes):  # otherwise it is borrowed
            adapter.check(part, shapes)
    # transformers 4 applies the adapter to the base that it names, and ignores the weights beside it.
    # So such a folder works there even if those weights hold the adapter already.
    base = json.loads((adapter.folder / CONFIG_FILE).read_bytes()).get("base_model_name_or_path")
    is_merged = _is_merged(adapter, checkpoint, str(base)) if base else False
    if is_merged is None:
        warn(
            f"The adapter in {checkpoint.name} is applied to the weights beside it. It was trained on "
            f"{base}, which differs from them or is not on this machine. {_IF_MERGED}"
        )
    return None if is_merged else adapter


def _is_merged(adapter: Adapter, checkpoint: Checkpoint, base: str) -> bool | None:
    """Whether the adapter is already merged into the checkpoint's weights.

    True if they equal `base` plus the adapter, False if they equal `base`, and None if they are neither or
    `base` cannot be read.
    """
    ours = checkpoint.tensors()
    shapes = ours.shapes().shapes
    try:
        theirs = open_checkpoint(_local_folder(base)).tensors()
        for name in (name for name in adapter.names if name in shapes):
            here, before = (each.read(name, *shapes[name]).float() for each in (ours, theirs))
            merged = adapter.apply(name, before).float()
            if torch.equal(merged.bfloat16(), before.bfloat16()):
                continue  # a layer that training left unchanged cannot tell the two apart
            if torch.equal(here.bfloat16(), before.bfloat16()):
                return False
            slack = _ROUNDING * float((merged - before).abs().max())
            return torch.allclose(here, merged, rtol=_ROUNDING, atol=slack) or None
    except (InputError, OSError, ValueError):  # the last two are from the hub's library
        return None
    return False


def _local_folder(model: str) -> Path:
    """The folder of this name, or the hub's model of this name if it has been downloaded."""
    from huggingface_hub import snapshot_download

    return Path(model if Path(model).is_dir() else snapshot_download(model, local_files_only=True))
