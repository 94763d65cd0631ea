"""Builds native.c for this CPU on first use, and keeps the result in the user's cache folder."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from qwen25_omni_neuron.progress import Progress

_SOURCE = Path(__file__).with_name("native.c")
_FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-fPIC")


@cache
def native_library() -> ctypes.CDLL | None:
    """None, after a warning, where it cannot be built."""
    try:
        return _load(shlex.split(os.environ.get("CC") or "cc"))
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        Progress().warn(
            f"Speech will be slower, as the vocoder's C kernels could not be built ({_cause(error)}). "
            "Install gcc, or set CC to a C compiler with OpenMP."
        )
        return None


def _load(compiler: list[str]) -> ctypes.CDLL:
    command = [*compiler, *_FLAGS]
    # The predefined macros name the compiler's version and every instruction set of this CPU.
    macros = _run(*command, "-dM", "-E", "-x", "c", os.devnull)
    key = repr((command, sorted(macros.splitlines()), _SOURCE.read_bytes()))
    name = f"vocoder-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    try:
        return _load_from(_cache_folder() / name, command)
    except (OSError, RuntimeError):  # a damaged file, or a home that is read-only or unknown
        with tempfile.TemporaryDirectory() as folder:
            return _load_from(Path(folder) / name, command)


def _load_from(library: Path, command: list[str]) -> ctypes.CDLL:
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            draft = Path(folder) / library.name
            _run(*command, "-shared", str(_SOURCE), "-o", str(draft))
            draft.replace(library)
    return ctypes.CDLL(str(library))


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qwen25-omni-neuron"


def _run(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True, errors="replace").stdout


def _cause(error: Exception) -> str:
    lines = (getattr(error, "stderr", None) or "").splitlines()
    return next((line for line in lines if "error" in line), str(error))
