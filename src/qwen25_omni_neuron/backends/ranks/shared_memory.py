"""Tensors in memory that the parent and the ranks share, so that one write serves them all.

The memory is a memfd. It takes no room in /dev/shm and has no name, so it goes with its last process.
"""

import ctypes
import mmap
import os
import pickle
import struct
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

ALIGNMENT = 64
_HEADER = struct.Struct("qq")  # where the layout begins and ends. The tensors lie before it.
_CLOSE_ON_EXEC = 1


class SharedBuffer:
    """Holds the tensors that were written last. It has one writer, and grows as that needs."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Makes a buffer, or opens the one whose descriptor this process has inherited."""
        self.descriptor = _new_memfd() if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor)
        self._memory = mmap.mmap(self.descriptor, 0)

    def write(self, tensors: Sequence[Tensor]) -> None:
        """Copies the tensors in. No reader may still be using the last ones."""
        layout, start = [], ALIGNMENT
        for tensor in tensors:
            layout.append((start, tensor.dtype, tensor.numel(), tuple(tensor.shape)))
            start += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
        described = pickle.dumps(layout)
        if (end := start + len(described)) > len(self._memory):
            os.ftruncate(self.descriptor, 2 * end)  # a page costs nothing until it is written
            self._memory = mmap.mmap(self.descriptor, 0)
        _HEADER.pack_into(self._memory, 0, start, end)
        self._memory[start:end] = described
        for place, tensor in zip(layout, tensors, strict=True):
            _view(self._memory, *place).copy_(tensor)

    def read(self, *, copy: bool) -> tuple[Tensor, ...]:
        """Returns the tensors. Without `copy` they are views, which the next `write` changes."""
        start, end = _HEADER.unpack_from(self._memory)
        if end > len(self._memory):
            self._memory = mmap.mmap(self.descriptor, 0)
        memory = bytearray(memoryview(self._memory)[:start]) if copy else self._memory
        return tuple(_view(memory, *place) for place in pickle.loads(self._memory[start:end]))


def _view(
    memory: mmap.mmap | bytearray, start: int, dtype: torch.dtype, count: int, shape: tuple[int, ...]
) -> Tensor:
    if not count:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=start).view(shape)


def _new_memfd() -> int:
    # Not os.memfd_create, which a Python that was built against an old C library lacks.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"qwen25-omni", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    os.ftruncate(descriptor, mmap.PAGESIZE)
    return descriptor
