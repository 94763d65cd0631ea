"""The compiler and its two caches. A compilation is finished, stored and counted only once the host waits."""

import hashlib
import os
import pickle
import stat
import tempfile
import warnings
from functools import cache
from pathlib import Path

from torch_neuronx import runtime
from torch_neuronx.bench import SITE, ordered, record
from torch_neuronx.neuron_dynamo_backend.exceptions import NEFFCompilationError

# What the key covers besides the graph, with the defaults on a trn2.
SETTINGS = {
    "NEURON_PLATFORM_TARGET_OVERRIDE": "trn2",
    "NEURON_LOGICAL_NC_CONFIG": "2",
    "NEURON_CC_FLAGS": "",
    "NEURON_COMPILER_OPT_LEVEL": "-O2",
    "NEURONXCC_VERSION": "",
}

counters = {}
failures = {}  # the error of each graph in memory, or None


def submit(graph, inputs, lowered):
    """Returns the key of a graph's text, and its NEFF: a stored one, or else `lowered`."""
    settings = [os.environ.get(name, default) for name, default in SETTINGS.items()]
    key = hashlib.sha256(repr([graph, inputs, settings]).encode()).hexdigest()
    record("trace", key=key, inputs=inputs, flags=os.environ.get("NEURON_CC_FLAGS", ""))
    folder = _folder()
    entry = folder and folder / key[:2] / key[2:4] / f"{key}.neff"
    stored = entry.read_bytes() if entry and entry.exists() else b""
    neff = stored or pickle.dumps(lowered)
    if key in failures:
        runtime.enqueue(lambda: _count("InMemoryHits"))
    else:
        rejected = not stored and any(text in inputs for text in ordered("reject"))
        failures[key] = (
            NEFFCompilationError(f"neuronx-cc failed on a graph of {inputs}") if rejected else None
        )
        runtime.enqueue(lambda: _finish(key, entry, neff, found=bool(stored)))
    return key, pickle.loads(neff)


def _finish(key, entry, neff, found):
    record("hit" if found else "miss", key=key)
    _count("InMemoryMisses")
    if entry:
        _count("PersistentHits" if found else "PersistentMisses")
    if failures[key]:
        raise failures[key]
    if not found:
        _count("TotalCompilations")
        if entry:
            _store(entry, neff)


def _store(entry, neff):
    if not _writable(entry):
        warnings.warn(f"could not store {entry}", stacklevel=1)
        return
    entry.parent.mkdir(parents=True, exist_ok=True)
    # As in the SDK, only its owner can read the file.
    with tempfile.NamedTemporaryFile(dir=entry.parent, delete=False) as file:
        file.write(neff)
    Path(file.name).replace(entry)


@cache
def _folder():
    """The persistent cache, or None. A process chooses it once."""
    locks = Path(os.environ.get("TORCH_NEURONX_NEFF_LOCAL_CACHE_DIR") or SITE / "local_cache")
    if not _writable(locks):
        raise RuntimeError(f"TORCH_NEURONX_NEFF_LOCAL_CACHE_DIR is not writable: {locks}")
    locks.mkdir(parents=True, exist_ok=True)
    (locks / "compile.lock").touch()
    folder = Path(os.environ.get("TORCH_NEURONX_NEFF_CACHE_DIR") or SITE / "neff_cache")
    if os.environ.get("TORCH_NEURONX_NEFF_DISABLE_CACHE") == "1" or not (
        folder.exists() or _writable(folder)
    ):
        return None
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _writable(path):
    """Goes by the mode, so that a folder is read-only for root too."""
    nearest = next(folder for folder in (path, *path.parents) if folder.is_dir())
    return bool(nearest.stat().st_mode & stat.S_IWUSR)


def _count(name):
    if os.environ.get("TORCH_NEURONX_METRICS_ENABLED") in ("1", "true", "yes"):
        name = f"CompilationCache.{name}"
        counters[name] = counters.get(name, 0) + 1
