"""The files of trained weights in an adapter's folder."""

import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qwen25_omni_neuron.checkpoint.tensors import file_stamp
from qwen25_omni_neuron.checkpoint.voices import VOICES_FILE
from qwen25_omni_neuron.errors import EngineError, InputError

WEIGHTS_FILE = "adapter_model.safetensors"
ENCODERS_FILE = "vit.safetensors"  # ms-swift's lora_llm tuner trains the encoders whole, and saves them here

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
# The files that we read, the same adapter in peft's older format, and ms-swift's copy of the voices.
_ACCOUNTED_FOR = (WEIGHTS_FILE, ENCODERS_FILE, "adapter_model.bin", VOICES_FILE)
# What transformers' Trainer, accelerate and DeepSpeed keep in order to resume a run.
_TRAINER_STATE = re.compile(
    r"optimizer|optim_states|scheduler|scaler|sampler|rng_state|random_states|dl_state_dict|training_args"
    r"|pytorch_model_fsdp"
)


class AdapterFile:
    """One safetensors file. It holds no tensor and no open file, so it can be pickled to a rank."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = file_stamp(self.path)
        if self._stamp is None:
            raise InputError(
                f"There is no {path}. Save the adapter with safe_serialization=True.", code="missing_file"
            )
        try:
            with safe_open(path, framework="pt") as file:
                keys = file.keys()
        except (OSError, SafetensorError) as error:
            raise self.damaged(str(error)) from error
        self.shapes = {key: self._checked_shape(key) for key in keys}

    def read(self, key: str) -> Tensor:
        """Reads one tensor, unless the file has changed since it was opened."""
        # Components load on first use, and a trainer may have overwritten the file by then.
        if file_stamp(self.path) != self._stamp:
            raise EngineError(
                f"{self.path} has changed since it was loaded. Load the model again.", code="adapter_replaced"
            )
        try:
            with safe_open(self.path, framework="pt") as file:
                return file.get_tensor(key)
        except (OSError, SafetensorError) as error:
            raise self.damaged(str(error)) from error

    def damaged(self, problem: str) -> InputError:
        """Makes the error for a problem with this file."""
        return InputError(
            f"{self.path} cannot be used: {problem}. Download or save the adapter again.",
            code="damaged_adapter",
        )

    def _checked_shape(self, key: str) -> tuple[int, ...]:
        tensor = self.read(key)
        if not tensor.is_floating_point() or tensor.itemsize < 2 or not tensor.isfinite().all():
            raise self.damaged(f"{key} does not hold finite floats of 16 bits or more")
        return tuple(tensor.shape)


def refuse_unread_weights(folder: Path, base_files: list[Path]) -> None:
    """Refuses a folder with trained weights that are in neither the adapter's files nor `base_files`."""
    unread = [
        path.name
        for path in sorted(folder.iterdir())
        if path.suffix in _WEIGHT_SUFFIXES
        and not path.name.startswith(".")  # macOS puts a ._ twin beside each file that it copies
        and path.name not in _ACCOUNTED_FOR
        and not _TRAINER_STATE.search(path.name)
        and path not in base_files
        and not _is_empty_state_dict(path)
    ]
    if unread:
        raise InputError(
            f"{folder} holds weights that would be ignored: {', '.join(unread)}. Merge them and the adapter "
            "with the tool that trained them, and give the saved model as --weights. If they are no part "
            "of this fine-tune, move them out of the folder.",
            code="unsupported_adapter",
        )


def _is_empty_state_dict(path: Path) -> bool:
    """Whether the file holds an empty dict, as the non_lora_trainables.bin of LLaVA's scripts can."""
    try:
        return torch.load(path, map_location="meta", weights_only=True, mmap=True) == {}
    except Exception:  # torch.load raises nothing narrower for a file of another kind
        return False
