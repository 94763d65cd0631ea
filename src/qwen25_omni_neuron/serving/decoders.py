"""Decodes media in a process for each request, so that a decoder's crash or hang costs that request alone."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from qwen25_omni_neuron.backends.channel import encode, start_worker
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.prompt import PromptBuilder, PromptRecipe
from qwen25_omni_neuron.serving.config import ServerConfig

Result = TypeVar("Result")


class Decoders:
    """One warm process has the libraries loaded, and forks for each job."""

    def __init__(self, recipe: PromptRecipe, config: ServerConfig) -> None:
        self._recipe, self._config = recipe, config
        self._turns = asyncio.Semaphore(config.decode_workers)
        self._start()

    async def run(self, job: Callable[[PromptBuilder], Result]) -> Result:
        """`job` must pickle, and so must its result."""
        async with self._turns:
            reader, writer = await asyncio.open_connection(sock=self._connect())
            pid = None
            try:
                pid = int.from_bytes(await reader.readexactly(4))
                writer.write(encode(job))
                writer.write_eof()
                data = await reader.read()
                pid = None
                result = await asyncio.to_thread(pickle.loads, data)
            except (EOFError, OSError, pickle.UnpicklingError):
                raise InputError(
                    f"The media's decoder crashed, or passed its limits of {self._config.decode_seconds:g} s and "
                    f"{self._config.decode_mib:,} MiB. Send a smaller file, or convert it to a common format.",
                    code="decoder_failed",
                ) from None
            finally:
                writer.transport.abort()
                if pid is not None:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self._socket.close()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _start(self) -> None:
        # One thread, because a process with more cannot safely fork.
        environment = {
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "TOKENIZERS_PARALLELISM": "false",
        }
        self._process, (channel,) = start_worker(
            "qwen25_omni_neuron.serving.decoder_worker",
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
