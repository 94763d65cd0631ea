"""Reads a checkpoint's tensors one at a time, under the whole model's names."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qwen25_omni_neuron.errors import InputError

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

Shape = tuple[int, ...]


class Tensors(Protocol):
    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor `name`, which must have `shape`, in its stored dtype.

        It may be a view of a mapped file, so copy whatever you keep.
        """


@dataclass
class TensorShapes:
    """Answers reads with empty `meta` tensors, to check a conversion without loading anything."""

    origin: str
    shapes: Mapping[str, Shape]
    used: set[str] = field(default_factory=set)

    def read(self, name: str, *shape: int) -> Tensor:
        _check(self.origin, name, self.shapes.get(name), shape)
        self.used.add(name)
        return torch.empty(shape, device="meta")


@dataclass(frozen=True)
class _Entry:
    file: Path
    key: str
    shape: Shape


class TensorFiles:
    """The safetensors files of one folder. It holds no open file, so it can be pickled to a rank."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        """`prefix` goes before stored names that lack it: a Thinker saved alone has no `thinker.`."""
        self._origin = str(folder)
        self._entries: dict[str, _Entry] = {}
        for file in _weight_files(folder):
            for key, shape in _read_header(file).items():
                self._entries[prefix + key.removeprefix(prefix)] = _Entry(file, key, shape)

    def shapes(self) -> TensorShapes:
        return TensorShapes(self._origin, {name: entry.shape for name, entry in self._entries.items()})

    def read(self, name: str, *shape: int) -> Tensor:
        entry = self._entries.get(name)
        _check(self._origin, name, entry.shape if entry else None, shape)
        assert entry is not None
        # One mapping for each tensor: its pages leave memory with the tensor, not with the shard.
        try:
            with safe_open(entry.file, framework="pt") as file:
                return file.get_tensor(entry.key)
        except (OSError, SafetensorError) as error:
            raise _damaged(entry.file, error) from error


def _check(origin: str, name: str, stored: Shape | None, wanted: Shape) -> None:
    if stored != wanted:
        problem = "lacks it" if stored is None else f"has it as {list(stored)}"
        raise InputError(
            f"The config calls for a tensor {name} of shape {list(wanted)}, but {origin} {problem}. "
            "Use a complete checkpoint with its own config.json.",
            code="wrong_checkpoint",
        )


def _weight_files(folder: Path) -> list[Path]:
    # The single file wins over an index, as it does in transformers.
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    index = folder / INDEX_FILE
    if not index.exists():
        raise InputError(
            f"{folder} has no weights: neither {SINGLE_FILE} nor {INDEX_FILE} is there. "
            "Download the whole checkpoint, or save it again as safetensors.",
            code="missing_file",
        )
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / name for name in sorted(names)]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(index, error) from error


def _read_header(path: Path) -> dict[str, Shape]:
    if not path.exists():
        raise InputError(f"The weight file {path} is missing. Download it again.", code="missing_file")
    try:
        with safe_open(path, framework="pt") as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} is damaged or only partly downloaded ({error}). Download it again.",
        code="damaged_checkpoint",
    )
