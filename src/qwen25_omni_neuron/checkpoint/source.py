"""Finds a checkpoint, in a folder or on the Hugging Face hub."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qwen25_omni_neuron.checkpoint.config import THINKER_ALONE, ModelConfig, parse_config
from qwen25_omni_neuron.checkpoint.lora import AdaptedTensors, Adapter
from qwen25_omni_neuron.checkpoint.manifest import Origin
from qwen25_omni_neuron.checkpoint.tensors import TensorFiles
from qwen25_omni_neuron.checkpoint.voices import VOICES_FILE
from qwen25_omni_neuron.errors import InputError

CONFIG_FILE = "config.json"
SMALL_FILES = ["*.json", "*.txt", "*.jinja"]
WEIGHT_FILES = ["*.safetensors", VOICES_FILE]


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path
    commit: str | None  # on the hub
    config: ModelConfig
    thinker_alone: bool
    adapter: Adapter | None = None

    def tensors(self) -> TensorFiles | AdaptedTensors:
        files = TensorFiles(self.folder, prefix="thinker." if self.thinker_alone else "")
        return files if self.adapter is None else AdaptedTensors(files, self.adapter)


def open_checkpoint(
    model: str | os.PathLike[str], revision: str | None = None, *, weights: bool = True
) -> Checkpoint:
    """Without `weights`, only the config and the tokenizer are fetched."""
    name = os.fspath(model)
    on_hub = isinstance(model, str) and _is_hub_name(name) and (bool(revision) or not Path(name).exists())
    if on_hub:
        # The config comes first, so that a wrong name costs no large download.
        folder = _download(name, revision, [CONFIG_FILE])
    else:
        folder = Path(name).expanduser().resolve()
        if not folder.is_dir():
            raise InputError(
                f"There is no checkpoint folder {name}. "
                "Give a folder, or a hub name such as Qwen/Qwen2.5-Omni-7B.",
                code="missing_file",
            )
        if revision is not None:
            raise InputError(f"A revision picks a commit on the hub, but {name} is a folder. Leave it out.")
    raw = _read_config(folder, name)
    config = parse_config(raw, name)
    commit = folder.name if on_hub else None
    if on_hub:
        _download(name, commit, SMALL_FILES + (WEIGHT_FILES if weights else []))
    return Checkpoint(name, folder, commit, config, raw["model_type"] == THINKER_ALONE)


def open_origin(origin: Origin, *, weights: bool = True) -> Checkpoint:
    """The checkpoint that a compiled folder was made from."""
    if origin.path is not None and not Path(origin.path).is_dir():
        raise InputError(
            f"The weights were at {origin.path}, which is gone. Give their new place with --weights DIR.",
            code="missing_file",
        )
    return open_checkpoint(
        origin.name if origin.path is None else Path(origin.path), origin.commit, weights=weights
    )


def _is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        reason = str(error).strip().split("\n")[0]
        raise InputError(
            f"{name} is not a folder here, and the hub did not deliver it ({reason}) "
            "Check the name, the revision, the connection and the free disk space, or give a folder.",
            code="checkpoint_unavailable",
        ) from error


def _read_config(folder: Path, name: str) -> Any:
    try:
        return json.loads((folder / CONFIG_FILE).read_bytes())
    except FileNotFoundError as error:
        raise InputError(
            f"{name} has no {CONFIG_FILE}, so it is not a checkpoint. Give the folder that holds that file.",
            code="missing_file",
        ) from error
    except (OSError, ValueError) as error:
        raise InputError(
            f"The {CONFIG_FILE} of {name} cannot be read ({error}). Restore it from the original checkpoint.",
            code="damaged_checkpoint",
        ) from error
