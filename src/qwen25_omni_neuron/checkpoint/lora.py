"""A PEFT LoRA adapter, merged into each of a checkpoint's tensors as it is read."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qwen25_omni_neuron.checkpoint.lora_config import CONFIG_FILE, MERGE_IT, read_lora_config
from qwen25_omni_neuron.checkpoint.tensors import Shape, TensorFiles, TensorShapes
from qwen25_omni_neuron.errors import EngineError, InputError

WEIGHTS_FILE = "adapter_model.safetensors"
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
    """Holds no tensor and no open file, so it can be pickled to a rank."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._file = Path(folder).expanduser().resolve() / WEIGHTS_FILE
        self._config = read_lora_config(self._file.parent)
        self._stamp = self._current_stamp()
        self._shapes = self._read_shapes()
        # Both are keyed by the whole model's names.
        self._updates: dict[str, _Update] = {}
        self._replacements: dict[str, str] = {}
        from_whole_model = any(key.removeprefix(PEFT_PREFIX).startswith(PARTS) for key in self._shapes)
        for key in self._shapes:
            self._add(key, root="" if from_whole_model else "thinker.")

    @property
    def parts(self) -> list[str]:
        """Which of `thinker`, with its encoders, and `talker` the adapter changes."""
        return sorted({name.partition(".")[0] for name in (*self._updates, *self._replacements)})

    def check(self, part: str, base: TensorShapes) -> None:
        """Refuses unless all that the adapter has for `part` fits the checkpoint."""
        for name in (*self._updates, *self._replacements):
            if not name.startswith(f"{part}."):
                continue
            if name not in base.shapes:
                raise self._misfit(f"it changes {name}, which is not there", base)
            wanted = self._updates[name].shapes(base.shapes[name]) if name in self._updates else {}
            if name in self._replacements:
                wanted[self._replacements[name]] = base.shapes[name]
            for key, shape in wanted.items():
                if self._shapes[key] != shape:
                    raise self._misfit(
                        f"{key} is {list(self._shapes[key])}, where the model and {CONFIG_FILE} "
                        f"call for {list(shape)}",
                        base,
                    )

    def apply(self, name: str, weight: Tensor) -> Tensor:
        if name in self._replacements:
            weight = self._read(self._replacements[name])
        if (update := self._updates.get(name)) is None:
            return weight
        a, b = (self._read(key).float().flatten(1) for key in (update.a, update.b))
        left, right = (a.T, b.T) if update.embedding else (b, a)
        # It stays in float32: an update is often smaller than one step of the stored bfloat16.
        merged = weight.to(torch.float32, copy=True)
        merged.flatten(1).addmm_(left, right, alpha=update.scale)
        return merged

    def _add(self, key: str, root: str) -> None:
        name = key.removeprefix(PEFT_PREFIX)
        if name.startswith("token2wav."):
            raise self._unsupported(
                f"changes Token2Wav ({key}). Train it on the Thinker, the encoders and the Talker alone."
            )
        factor = _FACTOR.fullmatch(name)
        if name == key or not (root + name).startswith(PARTS) or (".lora_" in name and not factor):
            raise self._unsupported(f"holds {key}, which is no part of a plain LoRA adapter. {MERGE_IT}")
        if factor:
            module = factor["module"]
            self._updates[f"{root}{module}.weight"] = self._update(module, bool(factor["embedding"]))
        elif ".original_module." not in name:  # peft's idle copy of one of the `modules_to_save`
            self._replacements[root + _WRAPPER.sub("", name)] = key

    def _update(self, module: str, embedding: bool) -> _Update:
        form = "lora_embedding_{}" if embedding else "lora_{}.weight"
        a, b = (f"{PEFT_PREFIX}{module}.{form.format(factor)}" for factor in "AB")
        for key in (a, b):
            if key not in self._shapes:
                raise self._damaged(f"it lacks {key}")
        if not self._config.targets(module):
            raise self._damaged(f"it has tensors for {module}, which {CONFIG_FILE} does not target")
        return _Update(a, b, self._config.rank(module), self._config.scale(module), embedding)

    def _read_shapes(self) -> dict[str, Shape]:
        if self._stamp is None:
            raise InputError(
                f"There is no {self._file}. Save the adapter with safe_serialization=True.",
                code="missing_file",
            )
        try:
            with safe_open(self._file, framework="pt") as file:
                keys = file.keys()
        except (OSError, SafetensorError) as error:
            raise self._damaged(str(error)) from error
        if not keys:
            raise self._damaged("it holds no tensors")
        return {key: self._checked_shape(key) for key in keys}

    def _checked_shape(self, key: str) -> Shape:
        tensor = self._read(key)
        if not tensor.is_floating_point() or tensor.itemsize < 2 or not tensor.isfinite().all():
            raise self._damaged(f"{key} does not hold finite floats of 16 bits or more")
        return tuple(tensor.shape)

    def _read(self, key: str) -> Tensor:
        # Components load late, and a trainer may have saved over the file since the first did.
        if self._current_stamp() != self._stamp:
            raise EngineError(
                f"{self._file} has changed since it was loaded. Load the model again.",
                code="adapter_replaced",
            )
        try:
            with safe_open(self._file, framework="pt") as file:
                return file.get_tensor(key)
        except (OSError, SafetensorError) as error:
            raise self._damaged(str(error)) from error

    def _current_stamp(self) -> tuple[int, int] | None:
        try:
            status = self._file.stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns

    def _damaged(self, problem: str) -> InputError:
        return InputError(
            f"{self._file} cannot be used: {problem}. Download or save the adapter again.",
            code="damaged_adapter",
        )

    def _unsupported(self, problem_and_cure: str) -> InputError:
        return InputError(f"{self._file} {problem_and_cure}", code="unsupported_adapter")

    def _misfit(self, problem: str, base: TensorShapes) -> InputError:
        return InputError(
            f"{self._file} does not fit {base.origin}: {problem}. Use an adapter that was trained on this "
            "model, and saved from the whole model or from its Thinker.",
            code="wrong_adapter",
        )


@dataclass(frozen=True)
class AdaptedTensors:
    """Reads as `TensorFiles` does, except that a merged tensor comes in float32."""

    base: TensorFiles
    adapter: Adapter

    def shapes(self) -> TensorShapes:
        return self.base.shapes()

    def read(self, name: str, *shape: int) -> Tensor:
        return self.adapter.apply(name, self.base.read(name, *shape))
