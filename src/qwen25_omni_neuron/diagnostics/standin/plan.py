"""What a stand-in is made from: tiny sizes, or those of a real checkpoint."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import Qwen2TokenizerFast

from qwen25_omni_neuron.checkpoint.config import parse_config
from qwen25_omni_neuron.diagnostics.standin.sizes import Config, tiny_config
from qwen25_omni_neuron.diagnostics.standin.template import CHATML
from qwen25_omni_neuron.diagnostics.standin.vocabulary import assign_ids, small_tokenizer
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.progress import Progress


@dataclass(frozen=True)
class Plan:
    config: Config
    tokenizer: Any
    text_template: str = CHATML
    trained: Mapping[str, Tensor] = field(default_factory=dict)  # every other tensor is random


def tiny_plan(layout: str) -> Plan:
    return _with_small_tokenizer(tiny_config(layout))


def plan_like(source: Path, progress: Progress) -> Plan:
    config = _read_config(source)
    if parse_config(config, str(source)).speech is None:
        raise InputError(
            f"The config of {source} has no Talker. Give the folder of a whole Qwen2.5-Omni model.",
            code="wrong_checkpoint",
        )
    if not _has_tokenizer(source):
        progress.say(f"{source} has no complete tokenizer, so the stand-in gets a small one of its own.")
        return _with_small_tokenizer(config)
    try:
        return Plan(config, Qwen2TokenizerFast.from_pretrained(source))
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise InputError(
            f"The tokenizer in {source} cannot be read ({error}). Download it again.",
            code="damaged_checkpoint",
        ) from error


def _with_small_tokenizer(config: Config) -> Plan:
    tokenizer = small_tokenizer()
    assign_ids(config, tokenizer)
    return Plan(config, tokenizer)


def _has_tokenizer(folder: Path) -> bool:
    files = {path.name for path in folder.iterdir()}
    has_vocabulary = "tokenizer.json" in files or {"vocab.json", "merges.txt"} <= files
    return has_vocabulary and "tokenizer_config.json" in files


def _read_config(folder: Path) -> Config:
    try:
        return json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read config.json in {folder} ({error}). Give a folder with a Qwen2.5-Omni config.",
            code="missing_file" if isinstance(error, OSError) else "damaged_checkpoint",
        ) from error
