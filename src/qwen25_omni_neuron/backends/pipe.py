"""Pickled messages between a back end and its worker processes."""

import io
import pickle
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor


class Pipe:
    """One end of a two-way connection to another process."""

    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)

    def send(self, message: object) -> None:
        """Sends any picklable object, tensors included."""
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
        """Sends what `encode` returned, so that a message for many ranks is pickled once."""
        self.connection.send_bytes(data)

    def receive(self) -> Any:
        """Waits for a message. Raises `EOFError` or `OSError` once the other process is gone."""
        return pickle.loads(self.connection.recv_bytes())

    def close(self) -> None:
        """Closes this end, which makes the other end's `receive` raise."""
        self.connection.close()


def start_worker(
    module: str,
    pipes: int,
    environment: Mapping[str, str],
    arguments: Sequence[str] = (),
    files: Sequence[int] = (),
    **options: Any,
) -> tuple[subprocess.Popen[bytes], list[Pipe]]:
    """Runs `python -m module ARGUMENTS DESCRIPTORS`, with those of `files` and then one for each pipe.

    Unlike `multiprocessing`, this never imports the user's script again. The worker has a session of
    its own, so that Ctrl-C reaches the parent alone.
    """
    pairs = [socket.socketpair() for _ in range(pipes)]
    theirs = [*files, *(pair[1].fileno() for pair in pairs)]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments, *map(str, theirs)],
        env={**environment, "PYTHONPATH": ":".join(filter(None, sys.path))},
        pass_fds=theirs,
        start_new_session=True,
        **options,
    )
    for _, end in pairs:
        end.close()
    return process, [Pipe(ours.detach()) for ours, _ in pairs]


def encode(message: object) -> bytes:
    """Pickles a message for `Pipe.send_encoded`."""
    buffer = io.BytesIO()
    _TensorPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    return buffer.getvalue()


class _TensorPickler(pickle.Pickler):
    """Pickles tensors as raw bytes. PyTorch's own way is slower, and sends a slice's whole storage."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        dense = value.clone(memory_format=torch.contiguous_format).view(-1)
        return _rebuild, (dense.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _rebuild(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not data.size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(data).view(dtype).view(shape)
