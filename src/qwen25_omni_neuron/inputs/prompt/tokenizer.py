"""Reads a checkpoint's tokenizer and JSON settings, whether transformers 4 or 5 saved them."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import Qwen2TokenizerFast

from qwen25_omni_neuron.checkpoint.source import TOKENIZER_CONFIG
from qwen25_omni_neuron.checkpoint.versions import TRANSFORMERS_5
from qwen25_omni_neuron.errors import InputError


def load_tokenizer(folder: Path) -> Any:
    """Loads the tokenizer in a checkpoint's folder."""
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        raise wrong_checkpoint(f"{folder} has no tokenizer (tokenizer.json, or vocab.json and merges.txt)")
    saved, whole = read_json(folder / TOKENIZER_CONFIG), folder / "tokenizer.json"
    options = {} if TRANSFORMERS_5 else _special_tokens(saved)
    try:
        if TRANSFORMERS_5 and whole.is_file():
            # It would keep only the file's vocabulary, and split every model's text by Qwen's rules.
            options["tokenizer_object"] = Tokenizer.from_file(str(whole))
        return Qwen2TokenizerFast.from_pretrained(folder, local_files_only=True, **options)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise wrong_checkpoint(f"The tokenizer in {folder} cannot be loaded ({error})") from error


def tokenizer_config(folder: Path) -> dict[str, Any]:
    """The contents of `tokenizer_config.json`, in the form that transformers 4 reads."""
    saved = read_json(folder / TOKENIZER_CONFIG)
    # transformers 5 may name its generic class, TokenizersBackend, which 4 lacks.
    return saved | _special_tokens(saved) | {"tokenizer_class": "Qwen2Tokenizer"}


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one where there is no such file."""
    try:
        contents = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise wrong_checkpoint(f"{path} cannot be read ({error})") from error
    if not isinstance(contents, dict):
        raise wrong_checkpoint(f"{path} does not hold a JSON object")
    return contents


def wrong_checkpoint(cause: str) -> InputError:
    """The error for a checkpoint's file that is missing or damaged."""
    return InputError(f"{cause}. Copy it from the original checkpoint.", code="wrong_checkpoint")


def _special_tokens(saved: dict[str, Any]) -> dict[str, Any]:
    """Converts the special tokens that transformers 5 saved into version 4's options.

    In 4, `extra_special_tokens` holds the named tokens. In 5, that key lists the unnamed ones.
    """
    extra = saved.get("extra_special_tokens")
    if isinstance(extra, dict):
        return {}
    named = {"extra_special_tokens": saved.get("model_specific_special_tokens") or {}}
    return named | ({"additional_special_tokens": extra} if extra else {})
