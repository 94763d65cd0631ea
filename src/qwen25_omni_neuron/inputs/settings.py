"""Reads the small files that say how a checkpoint wants its inputs."""

import json
from pathlib import Path
from typing import Any

from qwen25_omni_neuron.errors import InputError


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
    return InputError(f"{cause}. Copy it from the original checkpoint.", code="wrong_checkpoint")
