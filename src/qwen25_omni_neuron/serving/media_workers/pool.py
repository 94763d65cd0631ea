"""Decodes media in a process for each request, so that a decoder's crash or hang costs that request alone."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from qwen25_omni_neuron.backends.channel import encode, start_worker
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder, PromptRecipe
from qwen25_omni_neuron.serving.config import ServerConfig

Result = TypeVar("Result")

START_SECONDS = 120  # for the warm process to import its libraries


class Decoders:
    """One warm process has the libraries loaded, and forks for each job."""

    def __init__(self, recipe: PromptRecipe, config: ServerConfig) -> None:
        self._recipe, self._config = recipe, config
        self._turns = asyncio.Semaphore(config.decode_workers)
        self._start()

    async def run(self, job: Callable[[PromptBuilder], Result]) -> Result:
        """`job` must pickle, and so must its result."""
        async with self._turns:
            try:
                # The job's own timer should come first. This one also covers a warm process that is stuck.
                async with asyncio.timeout(self._config.decode_seconds + START_SECONDS):
                    data = await self._exchange(encode(job))
                result: Result | Exception = await asyncio.to_thread(pickle.loads, data)
            except RecursionError:
                raise InputError("The messages are nested too deeply. Remove the extra levels.") from None
            except (EOFError, OSError, pickle.UnpicklingError):
                raise InputError(
                    f"The media's decoder crashed, or passed its limits of {self._config.decode_seconds:g} s "
                    f"and {self._config.decode_mib:,} MiB. Send a smaller file, or convert it to a common "
                    "format.",
                    code="decoder_failed",
                ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self._socket.close()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    async def _exchange(self, job: bytes) -> bytes:
        connection, process, began = self._connect(), self._process, time.monotonic()
        reader, writer = await asyncio.open_connection(sock=connection)
        pid = None
        try:
            pid = int.from_bytes(await reader.readexactly(4))
            writer.write(job)
            writer.write_eof()
            return await reader.read()
        except asyncio.CancelledError:
            if pid is not None:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            elif process is self._process and time.monotonic() - began >= START_SECONDS:
                self.close()  # it is stuck, and the next job starts another
            raise
        finally:
            writer.transport.abort()

    def _start(self) -> None:
        # One thread, because a process with more cannot safely fork.
        environment = {
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "TOKENIZERS_PARALLELISM": "false",
        }
        self._process, (channel,) = start_worker(
            "qwen25_omni_neuron.serving.media_workers.worker",
            1,
            environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        channel.send((self._recipe, self._config.decode_seconds, self._config.decode_mib << 20))
        self._socket = socket.socket(fileno=os.dup(channel.connection.fileno()))
        channel.close()

    def _connect(self) -> socket.socket:
        if self._process.poll() is not None:
            self.close()
            self._start()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._socket, [b"j"], [theirs.fileno()])
        return ours
