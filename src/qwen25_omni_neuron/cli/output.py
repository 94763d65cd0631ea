"""Prints reports and warnings, and checks the paths that results go to."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from qwen25_omni_neuron.engine.options import OPTIONS
from qwen25_omni_neuron.errors import InputError

# The options that messages show as flags. Plain words, such as `stop` and `voice`, are left out.
_KEYWORDS = [
    "audio_track",
    "kv_cache_tokens",
    "logprobs",
    "max_model_len",
    "max_num_seqs",
    *(name for name in OPTIONS if "_" in name),
]
_KEYWORD = re.compile(rf"(?<!\S)({'|'.join(_KEYWORDS)})(?=[,.]?(\s|$))")


def flag_of(keyword: str) -> str:
    """Returns the flag for a keyword of the Python API, such as --top-k for top_k."""
    return "--" + keyword.replace("_", "-")


def with_flags(message: object) -> str:
    """Returns an error's or a warning's text, with each option that it mentions written as a flag."""
    return _KEYWORD.sub(lambda match: flag_of(match[1]), str(message))


def print_warnings(warnings: Iterable[str]) -> None:
    """Prints each warning to standard error."""
    for warning in warnings:
        click.echo(f"Warning: {with_flags(warning)}", err=True)


def print_report(report: Any, as_json: bool) -> None:
    """Prints a report of `diagnostics`, as text or as one JSON object."""
    click.echo(json.dumps(report.as_json()) if as_json else report)


def check_writable(path: Path) -> None:
    """Refuses a path that cannot be written. Call it before the model runs, so that no result is lost."""
    writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not writable:
        raise InputError(
            f"Cannot write {path}. Name a file in a folder that exists and is writable.", code="cannot_write"
        )


def make_folder(path: Path) -> None:
    """Makes a folder for results, or refuses one that cannot be written."""
    with suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    if not (path.is_dir() and os.access(path, os.W_OK)):
        raise InputError(f"Cannot write into {path}. Name a folder that is writable.", code="cannot_write")
