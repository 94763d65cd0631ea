"""Builds a C file for this CPU on first use, and keeps the result in the user's cache folder."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from qwen25_omni_neuron.checkpoint.digests import cache_folder
from qwen25_omni_neuron.progress import Progress

_FLAGS = ("-march=native", "-ffp-contract=fast", "-fopenmp", "-fPIC")


@cache
def build_library(source: Path, speeds_up: str, *flags: str) -> ctypes.CDLL | None:
    """Builds and loads a C file. If it cannot, it warns that `speeds_up` will be slower and returns None."""
    try:
        return _load(source, [*shlex.split(os.environ.get("CC") or "cc"), *flags, *_FLAGS])
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        Progress().warn(
            f"{speeds_up} will be slower, as its C kernels could not be built ({_cause(error)}). "
            "Install gcc, or set CC to a C compiler with OpenMP."
        )
        return None


def _load(source: Path, command: list[str]) -> ctypes.CDLL:
    # The predefined macros name the compiler's version and every instruction set of this CPU.
    macros = _run(*command, "-dM", "-E", "-x", "c", os.devnull)
    key = repr((command, sorted(macros.splitlines()), source.read_bytes()))
    name = f"{source.stem}-{_digest(key.encode())}"
    try:
        return _load_from(cache_folder(), name, source, command)
    except (OSError, RuntimeError):  # a home that is read-only or unknown
        with tempfile.TemporaryDirectory() as folder:
            return _load_from(Path(folder), name, source, command)


def _load_from(folder: Path, name: str, source: Path, command: list[str]) -> ctypes.CDLL:
    """Loads the library from `folder`, building it first if no intact copy is there.

    Its name ends in the digest of its bytes, since loading a damaged library can kill the process.
    """
    for library in folder.glob(f"{name}-*.so"):
        if library.stem == f"{name}-{_digest(library.read_bytes())}":
            return ctypes.CDLL(str(library))
        library.unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        draft = Path(drafts, "draft.so")
        _run(*command, "-shared", str(source), "-o", str(draft))
        library = draft.replace(folder / f"{name}-{_digest(draft.read_bytes())}.so")
    return ctypes.CDLL(str(library))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _run(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True, errors="replace").stdout


def _cause(error: Exception) -> str:
    lines = (getattr(error, "stderr", None) or "").splitlines()
    return next((line for line in lines if "error" in line), str(error))
