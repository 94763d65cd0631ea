"""The parent's side of a group of rank processes."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import torch

from qwen25_omni_neuron.backends.channel import Channel, encode, start_worker
from qwen25_omni_neuron.errors import EngineError, OmniError
from qwen25_omni_neuron.progress import Advance, ignore


class RankGroup:
    """The rank processes. Loads and calls have separate channels, so a load holds up no call."""

    def __init__(self, size: int) -> None:
        store = tempfile.mkdtemp(prefix="qwen25-omni-ranks-")
        environment = {
            **os.environ,
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size)),
        }
        self.process, channels = start_worker(
            "qwen25_omni_neuron.backends.cpu.worker",
            2 * size,
            environment,
            [store],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,  # gloo prints there, and standard output is for results
        )
        self._channels = {
            "call": (threading.Lock(), channels[:size]),
            "load": (threading.Lock(), channels[size:]),
        }
        self._end = weakref.finalize(self, _end, os.getpid(), self.process, store)

    def request(self, action: str, component: str, arguments: object, advance: Advance = ignore) -> Any:
        """Has every rank do the same, and returns rank 0's result."""
        message, (lock, channels) = encode((component, arguments)), self._channels[action]
        with lock:
            if not self._end.alive:
                raise EngineError("The cpu ranks have stopped. Load the model again.", code="rank_died")
            try:
                for channel in channels:
                    channel.send_encoded(message)
                result = self._collect(channels, advance)
            except BaseException as error:
                # The ranks are out of step now, and some may be waiting in a collective.
                self.close()
                if isinstance(error, EOFError | OSError):
                    raise EngineError(
                        f"A cpu rank died during {component}, most often for want of memory. "
                        "Load the model again, or compile it with --dtype bfloat16.",
                        code="rank_died",
                    ) from error
                raise
        if isinstance(result, OmniError):
            raise result
        return result

    def close(self) -> None:
        """Ends the processes. It is safe to call twice."""
        self._end()

    def _collect(self, channels: list[Channel], advance: Advance) -> Any:
        pending: dict[Any, Channel] = {channel.connection: channel for channel in channels}
        result = None
        while pending:
            for connection in wait(list(pending)):
                status, payload = pending[connection].receive()
                if status == "failed":
                    raise EngineError(
                        f"A cpu rank failed ({payload}). Load the model again.", code="rank_died"
                    )
                if status == "advance":
                    advance()
                else:
                    result = result if payload is None else payload
                    del pending[connection]
        return result


def _end(parent: int, process: subprocess.Popen[bytes], store: str) -> None:
    if os.getpid() != parent:
        return  # a forked child is exiting, and the ranks are not its own
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    shutil.rmtree(store, ignore_errors=True)
