"""Tensors in memory that is mapped straight from the system."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor


def lazy_zeros_like(tensor: Tensor) -> Tensor:
    """Zeros, of which a page costs memory only once it is written."""
    return _view(mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE), tensor)


def on_huge_pages(tensor: Tensor) -> Tensor:
    """A contiguous copy on huge pages. Decoding reads every weight once a step, and small pages slow that."""
    memory = mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # a system without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return _view(memory, tensor).copy_(tensor)


def _view(memory: mmap.mmap, like: Tensor) -> Tensor:
    return torch.frombuffer(memory, dtype=like.dtype).view(like.shape)
