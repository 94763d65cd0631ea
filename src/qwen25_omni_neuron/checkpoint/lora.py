"""A PEFT LoRA adapter, merged into each of a checkpoint's tensors as it is read."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.lora_config import CONFIG_FILE, MERGE_IT, read_lora_config
from qwen25_omni_neuron.checkpoint.lora_files import ENCODERS_FILE, WEIGHTS_FILE, AdapterFile
from qwen25_omni_neuron.checkpoint.tensors import Shape, TensorFiles, TensorShapes, released_name
from qwen25_omni_neuron.errors import InputError

PEFT_PREFIX = "base_model.model."
PARTS = ("thinker.", "talker.", "token2wav.")

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:[AB]\.weight|(?P<embedding>embedding_)[AB])")
# What peft leaves in the names of whole tensors. "default" is its name for an unnamed adapter.
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")


@dataclass(frozen=True)
class _Update:
    """Adds `scale * B @ A` to a weight. `a` and `b` are keys of the adapter's file."""

    a: str
    b: str
    rank: int
    scale: float
    embedding: bool  # its table is the transpose of a linear layer's weight

    def shapes(self, weight: Shape) -> dict[str, Shape]:
        outputs, *inputs = reversed(weight) if self.embedding else weight
        # A convolution keeps its kernel in A, and B is pointwise.
        return {self.a: (self.rank, *inputs), self.b: (outputs, self.rank, *[1] * (len(inputs) - 1))}


class Adapter:
    """An adapter's folder. It holds no tensor and no open file, so it can be pickled to a rank."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().resolve()
        self._config = read_lora_config(self.folder)
        self._file = AdapterFile(self.folder / WEIGHTS_FILE)
        if not self._file.shapes:
            raise self._file.damaged("it holds no tensors")
        # The encoders come last and so win, as they do in ms-swift.
        files = [self._file, *map(AdapterFile, self.folder.glob(ENCODERS_FILE))]
        self.paths = [self.folder / CONFIG_FILE, *(file.path for file in files)]
        # Both are keyed by the whole model's names.
        self._updates: dict[str, _Update] = {}
        self._replacements: dict[str, tuple[AdapterFile, str]] = {}
        from_whole_model = any(key.removeprefix(PEFT_PREFIX).startswith(PARTS) for key in self._file.shapes)
        for file in files:
            for key in file.shapes:
                self._add(file, key, root="" if from_whole_model else "thinker.")

    @property
    def names(self) -> list[str]:
        """The tensors that the adapter changes, by their names in the whole model."""
        return [*self._updates, *self._replacements]

    @property
    def parts(self) -> list[str]:
        """Which of `thinker`, with its encoders, and `talker` the adapter changes."""
        return sorted({name.partition(".")[0] for name in self.names})

    def check(self, part: str, base: TensorShapes) -> None:
        """Raises an error unless the adapter's tensors for `part` fit the checkpoint's shapes."""
        for name, (file, key) in self._replacements.items():
            if name.startswith(f"{part}."):
                _check_shapes(file, {key: _base_shape(file, name, base)}, base)
        for name, update in self._updates.items():
            if name.startswith(f"{part}."):
                _check_shapes(self._file, update.shapes(_base_shape(self._file, name, base)), base)

    def apply(self, name: str, weight: Tensor) -> Tensor:
        """Returns the checkpoint's tensor `name` with the adapter's changes merged in."""
        if name in self._replacements:
            file, key = self._replacements[name]
            weight = file.read(key)
        if (update := self._updates.get(name)) is None:
            return weight
        a, b = (self._file.read(key).float().flatten(1) for key in (update.a, update.b))
        left, right = (a.T, b.T) if update.embedding else (b, a)
        # The sum stays in float32: an update is often smaller than one step of the stored bfloat16.
        merged = weight.to(torch.float32, copy=True)
        merged.flatten(1).addmm_(left, right, alpha=update.scale)
        return merged

    def _add(self, file: AdapterFile, key: str, root: str) -> None:
        name = key.removeprefix(PEFT_PREFIX)
        if name.startswith("token2wav."):
            raise _unsupported(
                file,
                f"changes Token2Wav ({key}). Train it on the Thinker, the encoders and the Talker alone.",
            )
        factor = _FACTOR.fullmatch(name) if file is self._file else None
        if name == key or not (root + name).startswith(PARTS) or (".lora_" in name and not factor):
            raise _unsupported(file, f"holds {key}, which is no part of a plain LoRA adapter. {MERGE_IT}")
        if factor:
            module = factor["module"]
            update = self._update(module, bool(factor["embedding"]))
            self._updates[released_name(f"{root}{module}.weight")] = update
        elif ".original_module." not in name:  # peft's idle copy of one of the `modules_to_save`
            self._replacements[released_name(root + _WRAPPER.sub("", name))] = file, key

    def _update(self, module: str, embedding: bool) -> _Update:
        form = "lora_embedding_{}" if embedding else "lora_{}.weight"
        a, b = (f"{PEFT_PREFIX}{module}.{form.format(factor)}" for factor in "AB")
        for key in (a, b):
            if key not in self._file.shapes:
                raise self._file.damaged(f"it lacks {key}")
        if not self._config.targets(module):
            raise self._file.damaged(f"it has tensors for {module}, which {CONFIG_FILE} does not target")
        return _Update(a, b, self._config.rank(module), self._config.scale(module), embedding)


def _base_shape(file: AdapterFile, name: str, base: TensorShapes) -> Shape:
    if name not in base.shapes:
        raise _misfit(file, f"it changes {name}, which is not there", base)
    return base.shapes[name]


def _check_shapes(file: AdapterFile, wanted: dict[str, Shape], base: TensorShapes) -> None:
    for key, shape in wanted.items():
        if file.shapes[key] != shape:
            problem = f"{key} is {list(file.shapes[key])}, where the model and {CONFIG_FILE} call for"
            raise _misfit(file, f"{problem} {list(shape)}", base)


def _unsupported(file: AdapterFile, problem_and_cure: str) -> InputError:
    return InputError(f"{file.path} {problem_and_cure}", code="unsupported_adapter")


def _misfit(file: AdapterFile, problem: str, base: TensorShapes) -> InputError:
    return InputError(
        f"{file.path} does not fit {base.origin}: {problem}. Use an adapter that was trained on this "
        "model, and saved from the whole model or from its Thinker.",
        code="wrong_adapter",
    )


@dataclass(frozen=True)
class AdaptedTensors:
    """Reads as `TensorFiles` does, except that a merged tensor comes in float32."""

    base: TensorFiles
    adapters: tuple[Adapter, ...]

    def shapes(self) -> TensorShapes:
        """The base's shapes, which an adapter never changes."""
        return self.base.shapes()

    def read(self, name: str, *shape: int) -> Tensor:
        weight = self.base.read(name, *shape)
        for adapter in self.adapters:
            weight = adapter.apply(name, weight)
        return weight
