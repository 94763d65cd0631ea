"""Reads the machine's files and asks its tools. Nothing here opens a device."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path("/")
TIMEOUT_SECONDS = 30


def read(path: str) -> str | None:
    """Returns the text of a system file, or None if it cannot be read."""
    try:
        return (ROOT / path).read_text().strip()
    except OSError:
        return None


def driver_version() -> str | None:
    """The version of the loaded kernel module, or None if it cannot be read."""
    return read("sys/module/neuron/version")


def find(program: str) -> str | None:
    """Returns a program's path, from PATH or from the Neuron tools' folder."""
    return shutil.which(program) or shutil.which(program, path=ROOT / "opt/aws/neuron/bin")


def ask(program: str, *arguments: str, seconds: float = TIMEOUT_SECONDS) -> str | None:
    """What the program prints, or None if it is absent, fails or hangs."""
    if (path := find(program)) is None:
        return None
    try:
        return subprocess.run(
            [path, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, "LC_ALL": "C"},
            timeout=seconds,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
