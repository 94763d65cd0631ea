"""Downloads named files of a repository on the Hugging Face hub."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

from qwen25_omni_neuron.errors import InputError

_LOG_IN = "set HF_TOKEN to a token of that account, or run `hf auth login`"


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))


def download(name: str, revision: str | None, files: Iterable[str]) -> Path:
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
    except (OSError, ValueError) as error:
        reason = str(error).strip().split("\n")[0]
        raise InputError(
            f"{name} is not a folder here, and the hub did not deliver it ({reason}) "
            "Check the name, the revision, the connection and the free disk space, or give a folder. "
            f"If only some account has access to it, {_LOG_IN}.",
            code="checkpoint_unavailable",
        ) from error
