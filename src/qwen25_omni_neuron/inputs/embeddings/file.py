"""An item's encoder output, and its file. Every release must read the format in docs/inputs.md."""

import json
import math
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.limits import MAX_SECONDS
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.sources.opening import open_file
from qwen25_omni_neuron.inputs.types import Modality

FORMAT, FORMAT_VERSION = "qwen25-omni-embedding", 1
MAX_HEADER_BYTES = 2**16
MAX_FILE_BYTES = 2**30  # twice the largest context, at the 7B's width in float32
MAX_VALUE = 1e15  # larger values overflow the first norm, which puts NaN in the KV cache
_ENCODERS = {"image": [{"vision"}], "audio": [{"audio"}], "video": [{"vision"}, {"vision", "audio"}]}


@dataclass(frozen=True, kw_only=True, eq=False)
class Embedding:
    """The encoder's output for one item, from `Omni.encode`. Give it, or its file, as a `*_embeds` part."""

    modality: Modality
    tensors: Mapping[str, Tensor] = field(repr=False)  # for each encoder: [tokens, width] float32
    fingerprints: Mapping[str, str] = field(repr=False)  # for each encoder
    grid: tuple[int, int, int]  # frame pairs, and the rows and columns of tokens in each
    seconds_per_pair: float
    warnings: tuple[str, ...] = ()

    @property
    def tokens(self) -> int:
        """How many tokens of a prompt it fills."""
        return sum(map(len, self.tensors.values()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file, which appears whole or not at all."""
        metadata = {
            "format": FORMAT,
            "format_version": str(FORMAT_VERSION),
            "modality": self.modality,
            "grid": json.dumps(self.grid),
            "seconds_per_pair": repr(float(self.seconds_per_pair)),
            **{f"{encoder}_fingerprint": value for encoder, value in self.fingerprints.items()},
        }
        tensors = {encoder: values.contiguous() for encoder, values in self.tensors.items()}
        try:
            _write(Path(path).expanduser(), safetensors.torch.save(tensors, metadata))
        except OSError as error:
            raise InputError(
                f"Cannot write {path} ({error.strerror}). Name a file in a writable folder with room.",
                code="cannot_write",
            ) from error


def open_embedding(item: MediaItem, width: int) -> Embedding:
    """Returns the embedding that an item holds or names, after checking that it suits the model's `width`."""
    embedding = item.source
    if isinstance(embedding, Tensor | np.ndarray | list | tuple | dict):
        cause = f"is a bare {type(embedding).__name__}, which names neither its grid nor its encoder"
        raise refused(item.name, cause, "Give what `Omni.encode` returns, or its file")
    if not isinstance(embedding, Embedding):
        with open_file(item) as file:
            embedding = _read(file, item.name)
    _check_tensors(embedding, item.name, item.modality, width)
    _check_layout(embedding, item.name)
    return embedding


def refused(name: str, cause: str, cure: str = "Encode the media again with this model") -> InputError:
    """The error for an embedding that cannot be used."""
    return InputError(f"The {name} {cause}. {cure}.", code="invalid_embedding")


def _read(file: BinaryIO, name: str) -> Embedding:
    try:
        header, metadata = _read_header(file, name)
        data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise refused(name, f"is larger than {MAX_FILE_BYTES >> 30} GiB")
        tensors = safetensors.torch.load(header + data)
        pairs, rows, columns = json.loads(metadata["grid"])
        return Embedding(
            modality=metadata["modality"],
            tensors=tensors,
            fingerprints={encoder: metadata[f"{encoder}_fingerprint"] for encoder in tensors},
            grid=(pairs, rows, columns),
            seconds_per_pair=float(metadata["seconds_per_pair"]),
        )
    except InputError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise refused(name, f"is damaged or cut short ({type(error).__name__}: {error})") from error


def _check_tensors(embedding: Embedding, name: str, modality: Modality, width: int) -> None:
    if embedding.modality != modality:
        raise refused(name, f"was made from {embedding.modality[:20]}", "Give it under that type's _embeds")
    if set(embedding.tensors) not in _ENCODERS[modality]:
        raise refused(name, f"holds the tensors {sorted(embedding.tensors)}, which do not suit {modality}")
    for values in embedding.tensors.values():
        if values.ndim != 2 or not len(values) or not values.is_floating_point() or values.itemsize < 2:
            raise refused(name, f"holds {values.dtype} of shape {list(values.shape)}, not rows of floats")
        if values.shape[1] != width:
            raise refused(name, f"has a width of {values.shape[1]:,}, and this model's is {width:,}")
        if not values.float().abs().max() <= MAX_VALUE:
            raise refused(name, "holds NaN, infinity or values that no encoder gives")


def _check_layout(embedding: Embedding, name: str) -> None:
    grid, seconds, rows = embedding.grid, embedding.seconds_per_pair, len(embedding.tensors.get("vision", ()))
    whole = all(type(side) is int and side >= 0 for side in grid)
    if not whole or math.prod(grid) != rows or (embedding.modality == "image" and grid[0] != 1):
        raise refused(name, f"has the grid {list(grid)}, which does not suit its {rows:,} rows of pictures")
    if not (0 < seconds <= 2 * MAX_SECONDS if embedding.modality == "video" else seconds == 0):
        raise refused(name, f"has an impossible seconds_per_pair, {seconds}")


def _read_header(file: BinaryIO, name: str) -> tuple[bytes, dict[str, Any]]:
    """Returns the header and its metadata. safetensors reads metadata only from a path, not a stream."""
    start = file.read(8)
    length = int.from_bytes(start, "little")
    text = file.read(length) if length <= MAX_HEADER_BYTES else b""
    metadata = json.loads(text).get("__metadata__") if text.startswith(b"{") else None
    if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
        raise refused(name, "is not an embedding file", "Make one with `qwen25-omni encode` or `Omni.encode`")
    if (version := int(metadata["format_version"])) > FORMAT_VERSION:
        cause = f"has format {version}, and this release reads up to {FORMAT_VERSION}"
        raise refused(name, cause, "Upgrade this package's checkout, or encode the media again")
    return start + text, metadata


def _write(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(data)
        return
    path = path.resolve()
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
