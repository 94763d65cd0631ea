"""What a stand-in is made from: tiny sizes, or those of a real checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.prompt.tokenizer import load_tokenizer
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.standin.sizes import Config, tiny_config
from qwen25_omni_neuron.standin.template import CHATML
from qwen25_omni_neuron.standin.vocabulary import assign_ids, small_tokenizer


@dataclass(frozen=True)
class Plan:
    config: Config
    tokenizer: Any
    text_template: str = CHATML
    trained: Mapping[str, Tensor] = field(default_factory=dict)  # every other tensor is random


def tiny_plan(layout: str) -> Plan:
    return _with_small_tokenizer(tiny_config(layout))


def plan_like(source: Path | str, progress: Progress) -> Plan:
    """Takes the sizes and the tokenizer of a folder or a hub name. No weights are fetched."""
    checkpoint = open_checkpoint(source, weights=False)
    if checkpoint.config.speech is None:
        raise InputError(
            f"The config of {source} has no Talker. Give a whole Qwen2.5-Omni model.", code="wrong_checkpoint"
        )
    if not _has_tokenizer(checkpoint.folder):
        progress.say(f"{source} has no complete tokenizer, so the stand-in gets a small one of its own.")
        return _with_small_tokenizer(checkpoint.raw_config())
    return Plan(checkpoint.raw_config(), load_tokenizer(checkpoint.folder))


def _with_small_tokenizer(config: Config) -> Plan:
    tokenizer = small_tokenizer()
    assign_ids(config, tokenizer)
    return Plan(config, tokenizer)


def _has_tokenizer(folder: Path) -> bool:
    files = {path.name for path in folder.iterdir()}
    has_vocabulary = "tokenizer.json" in files or {"vocab.json", "merges.txt"} <= files
    return has_vocabulary and "tokenizer_config.json" in files
