"""Reads a checkpoint's tensors one at a time, under the whole model's names."""

import json
import re
from collections.abc import Mapping, Sequence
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
Stamp = tuple[int, int]


def released_name(name: str) -> str:
    """A tensor's name in Qwen's files. transformers 5 keeps the Thinker's parts one level deeper."""
    name = re.sub(r"^thinker\.model\.(?=visual\.|audio_tower\.)", "thinker.", name)
    return re.sub(r"^thinker\.model\.language_model\.", "thinker.model.", name)


class Tensors(Protocol):
    """A source of tensors, by their names in the whole model."""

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


class TensorFiles:
    """The safetensors files of one folder. It holds no open file, so it can be pickled to a rank."""

    def __init__(
        self, folder: Path, prefix: str = "", defaults: Mapping[str, Sequence[float]] | None = None
    ) -> None:
        """`prefix` goes before stored names that lack it: a Thinker saved alone has no `thinker.`.

        `defaults` gives the values of vectors that the files may lack.
        """
        self._origin = str(folder)
        self._defaults = dict(defaults or {})
        self._shapes: dict[str, Shape] = {name: (len(values),) for name, values in self._defaults.items()}
        self._places: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its key there
        for file in weight_files(folder):
            for key, shape in read_header(file).items():
                name = released_name(prefix + key.removeprefix(prefix))
                self._places[name], self._shapes[name] = (file, key), shape

    def shapes(self) -> TensorShapes:
        """Returns a reader of the same tensors that loads nothing."""
        return TensorShapes(self._origin, self._shapes)

    def read(self, name: str, *shape: int) -> Tensor:
        _check(self._origin, name, self._shapes.get(name), shape)
        if name not in self._places:
            return torch.tensor(self._defaults[name], dtype=torch.float32)
        return read_tensor(*self._places[name])


def file_stamp(path: Path) -> Stamp | None:
    """Returns a file's size and time, which change when it is written or replaced. None if it is gone."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def read_tensor(path: Path, key: str) -> Tensor:
    """Maps one tensor of a safetensors file into memory."""
    # One mapping for each tensor: its pages leave memory with the tensor, not with the shard.
    try:
        with safe_open(path, framework="pt") as file:
            return file.get_tensor(key)
    except (OSError, SafetensorError) as error:
        raise _damaged(path, error) from error


def _check(origin: str, name: str, stored: Shape | None, wanted: Shape) -> None:
    if stored != wanted:
        problem = "lacks it" if stored is None else f"has it as {list(stored)}"
        raise InputError(
            f"The config calls for a tensor {name} of shape {list(wanted)}, but {origin} {problem}. "
            "Use a complete checkpoint with its own config.json.",
            code="wrong_checkpoint",
        )


def weight_files(folder: Path) -> list[Path]:
    """Lists a checkpoint's safetensors files."""
    # The single file wins over an index, as it does in transformers.
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    return sorted(set(read_index(folder).values()))


def read_index(folder: Path) -> dict[str, Path]:
    """The shard that holds each stored tensor."""
    index = folder / INDEX_FILE
    if not index.exists():
        raise InputError(
            f"{folder} has no weights: neither {SINGLE_FILE} nor {INDEX_FILE} is there. "
            "Download the whole checkpoint, or save it again as safetensors.",
            code="missing_file",
        )
    try:
        return {key: folder / name for key, name in json.loads(index.read_bytes())["weight_map"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(index, error) from error


def read_header(path: Path) -> dict[str, Shape]:
    """Reads the shape of each tensor in a safetensors file."""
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
