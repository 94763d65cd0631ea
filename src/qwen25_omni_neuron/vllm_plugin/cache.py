"""The folders for views and compiled artifacts. We check them, as vllm-neuron loads whatever it finds."""

import fcntl
import json
import os
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from qwen25_omni_neuron.checkpoint.digests import cache_folder, strict_stamp
from qwen25_omni_neuron.compilation.manifest import fingerprint
from qwen25_omni_neuron.vllm_plugin.view import View


def default_cache() -> Path:
    """The cache's folder when --cache-dir is not given."""
    return cache_folder() / "vllm"


def view_folder(cache: Path, view: View) -> Path:
    """Names a view's folder after its contents, so that changed weights get a new one."""
    links = {name: [str(target), *strict_stamp(target)] for name, target in view.links.items()}
    return cache / "views" / fingerprint({"documents": view.documents, "links": links})


def artifacts_folder(cache: Path, view: Path, settings: dict[str, Any]) -> Path:
    """Names the artifacts' folder after the settings and the view, whose path and weights they may hold."""
    return cache / "artifacts" / fingerprint({"view": str(view), **settings})


@contextmanager
def claimed(artifacts: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Waits until `artifacts` is complete, or is empty and locked for us to fill. The lock survives exec."""
    artifacts.mkdir(parents=True, exist_ok=True)
    with artifacts.with_suffix(".lock").open("w") as lock:
        waiting = False
        while not is_whole(artifacts):
            if _take(lock.fileno()):
                shutil.rmtree(artifacts)
                artifacts.mkdir()
                say(f"Compiling into {artifacts}. Later starts will reuse it.")
                break
            if not waiting:
                say(f"Another start is compiling into {artifacts}. Waiting for it.")
            waiting = True
            time.sleep(1)
        else:
            say(f"Reusing {artifacts}.")
        yield


def _take(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    os.set_inheritable(lock, True)
    return True


def is_whole(artifacts: Path) -> bool:
    """Whether a compile finished. NxDI writes its files in place, so each is opened to detect truncation."""
    try:
        config = json.loads((artifacts / "neuron_config.json").read_bytes())["neuron_config"]
        zipfile.ZipFile(artifacts / "model.pt").close()
        if config.get("save_sharded_checkpoint"):
            for rank in range(config["tp_degree"]):
                with safe_open(artifacts / f"weights/tp{rank}_sharded_checkpoint.safetensors", "pt"):
                    pass
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile, SafetensorError):
        return False
    return True
