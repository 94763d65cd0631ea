"""Watches and ends the processes of a group of ranks."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

EXIT_SECONDS = 30


def cpu_seconds(process: subprocess.Popen[bytes], *, ranks_too: bool) -> float:
    """The CPU time of the ranks' children, such as a compiler, and of the ranks if asked."""
    total = 0.0
    for each in _descendants(process):
        with suppress(psutil.NoSuchProcess):
            times = each.cpu_times()
            total += times.children_user + times.children_system
            if ranks_too or each.ppid() != process.pid:
                total += times.user + times.system
    return total


def end_ranks(parent: int, process: subprocess.Popen[bytes], scratch: Path) -> None:
    """Kills the ranks that the process `parent` started, waits until they are gone, and deletes `scratch`."""
    if os.getpid() != parent:
        return  # a forked child is exiting, and the ranks are not its own
    ranks, deadline = _descendants(process), time.monotonic() + EXIT_SECONDS
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    for rank in ranks:  # the next ranks cannot have a NeuronCore until the last thread on it has gone
        with suppress(psutil.NoSuchProcess):
            rank.kill()
            while time.monotonic() < deadline and (
                rank.status() != psutil.STATUS_ZOMBIE or rank.num_threads() > 1
            ):
                time.sleep(0.005)
    shutil.rmtree(scratch, ignore_errors=True)


def _descendants(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).children(recursive=True)
    return []
