"""Hashes files. A large file's digest is cached on disk, so the file is read only once."""

import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

LARGE_BYTES = 64 << 20


def cache_folder() -> Path:
    """This package's folder in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qwen25-omni-neuron"


def json_digest(value: Any) -> str:
    """A short digest of a JSON value. The order of keys counts."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def file_digests(paths: Iterable[Path]) -> list[str]:
    """The digest of each file, computed in parallel."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(file_digest, paths))


def file_digest(path: Path) -> str:
    """A short digest of every byte of a file."""
    if path.stat().st_size < LARGE_BYTES:
        return _read_digest(path)
    stamp = strict_stamp(path)
    with suppress(OSError, ValueError, TypeError, RuntimeError):  # RuntimeError: no home folder
        noted_stamp, noted = json.loads(_note(path).read_bytes())
        if noted_stamp == stamp:
            return str(noted)
    digest = _read_digest(path)
    with suppress(OSError, RuntimeError):  # an uncached file is only read again
        _note(path).parent.mkdir(parents=True, exist_ok=True)
        _note(path).write_text(json.dumps([stamp, digest]))
    return digest


def strict_stamp(path: Path) -> list[int]:
    """A file's size and times. ctime moves even where a copy restores the modification time."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _note(path: Path) -> Path:
    return cache_folder() / "digests" / json_digest(str(path.resolve()))


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
