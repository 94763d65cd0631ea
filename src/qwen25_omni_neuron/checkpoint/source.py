"""Finds a checkpoint, in a folder or on the Hugging Face hub."""

import glob
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qwen25_omni_neuron.checkpoint.config import (
    FIXED_ROPE_THETA,
    THINKER_ALONE,
    ModelConfig,
    in_version_4_form,
    parse_config,
)
from qwen25_omni_neuron.checkpoint.lora import AdaptedTensors, Adapter
from qwen25_omni_neuron.checkpoint.lora_config import CONFIG_FILE as ADAPTER_CONFIG
from qwen25_omni_neuron.checkpoint.lora_files import ENCODERS_FILE, WEIGHTS_FILE
from qwen25_omni_neuron.checkpoint.tensors import INDEX_FILE, SINGLE_FILE, TensorFiles, weight_files
from qwen25_omni_neuron.checkpoint.voices import VOICES_FILE
from qwen25_omni_neuron.errors import InputError

CONFIG_FILE = "config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_FILES = [
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
]
PROCESSOR_FILES = [
    "chat_template.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "processor_config.json",
]
DIT_FREQUENCIES = "token2wav.code2wav_dit_model.rotary_embed.inv_freq"  # transformers 5 does not save it
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LOG_IN = "set HF_TOKEN to a token of that account, or run `hf auth login`"


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a folder was compiled from, whose weights are read at load."""

    name: str  # as given to `compile`
    path: str | None  # absolute, for a folder
    commit: str | None  # for the hub


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder on this machine, with its parsed config."""

    name: str  # as the user gave it
    folder: Path
    commit: str | None  # on the hub
    config: ModelConfig
    thinker_alone: bool
    adapters: tuple[Adapter, ...] = ()  # in the order in which they are merged. `adapted` sets them.
    dit_frequencies: tuple[float, ...] | None = None  # used if the files have none; else those are computed

    def tensors(self) -> TensorFiles | AdaptedTensors:
        """Opens the weights, with any adapters merged in."""
        defaults = {}
        if self.config.speech:
            size = self.config.speech.dit.head_dim
            computed = [FIXED_ROPE_THETA ** -(index / size) for index in range(0, size, 2)]
            defaults[DIT_FREQUENCIES] = self.dit_frequencies or computed
        files = TensorFiles(self.folder, "thinker." if self.thinker_alone else "", defaults)
        return AdaptedTensors(files, self.adapters) if self.adapters else files

    def paths(self) -> list[Path]:
        """The files that decide what the model writes: its settings, tokenizer, weights and adapters."""
        names = (CONFIG_FILE, TOKENIZER_CONFIG, *TOKENIZER_FILES, *PROCESSOR_FILES)
        settings = [self.folder / name for name in names if (self.folder / name).exists()]
        return [
            *settings,
            *weight_files(self.folder),
            *(path for each in self.adapters for path in each.paths),
        ]

    def raw_config(self) -> dict[str, Any]:
        """The contents of `config.json`, in the form that transformers 4 reads."""
        return in_version_4_form(_read_config(self.folder, self.name))

    def fetch(self, *files: str) -> None:
        """Downloads those of `files` that the hub has. A local folder is left as it is."""
        if self.commit is not None:
            _download(self.name, self.commit, files)


def open_checkpoint(
    model: str | os.PathLike[str], revision: str | None = None, *, weights: bool = True
) -> Checkpoint:
    """Opens a folder or a hub name. Without `weights`, the weights and the voices are not downloaded."""
    name = os.fspath(model)
    on_hub = isinstance(model, str) and _HUB_NAME.fullmatch(name) and (revision or not Path(name).exists())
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
    checkpoint = Checkpoint(name, folder, commit, config, raw["model_type"] == THINKER_ALONE)
    checkpoint.fetch(TOKENIZER_CONFIG, *TOKENIZER_FILES, *PROCESSOR_FILES)
    if on_hub and weights:
        checkpoint.fetch(SINGLE_FILE, INDEX_FILE, VOICES_FILE, ADAPTER_CONFIG, WEIGHTS_FILE, ENCODERS_FILE)
        checkpoint.fetch(*(os.path.relpath(file, folder) for file in weight_files(folder)))
    return checkpoint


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


def _download(name: str, revision: str | None, files: Iterable[str]) -> Path:
    """Fetches those of `files` that the repository has, and returns the folder, named for its commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    # Exact names, because a wildcard also matches inside folders such as a Trainer's checkpoint-500/.
    patterns = [glob.escape(file) for file in files]
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except GatedRepoError as error:
        raise InputError(
            f"{name} is gated, and the hub refused access to it. "
            f"Ask for access on its page on the hub, then {_LOG_IN}.",
            code="checkpoint_unavailable",
        ) from error
    except Exception as error:  # from version 1 on, the errors of its HTTP library are no OSError
        reason = str(error).strip().split("\n")[0]
        raise InputError(
            f"{name} is not a folder here, and the hub did not deliver it ({reason}) "
            "Check the name, the revision, the connection and the free disk space, or give a folder. "
            f"If only some account has access to it, {_LOG_IN}.",
            code="checkpoint_unavailable",
        ) from error


def _read_config(folder: Path, name: str) -> Any:
    try:
        return json.loads((folder / CONFIG_FILE).read_bytes())
    except FileNotFoundError as error:
        cure = (
            "It is an adapter: give it as --lora, with the model that it was trained on."
            if (folder / ADAPTER_CONFIG).exists()
            else "Give the folder that holds that file."
        )
        raise InputError(
            f"{name} has no {CONFIG_FILE}, so it is not a checkpoint. {cure}", code="missing_file"
        ) from error
    except (OSError, ValueError) as error:
        raise InputError(
            f"The {CONFIG_FILE} of {name} cannot be read ({error}). Restore it from the original checkpoint.",
            code="damaged_checkpoint",
        ) from error
