"""How calls of the vocoder that run at once share the host's cores."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

_current: ContextVar["CoreShare | None"] = ContextVar("core_share", default=None)


class CoreShare:
    """How many threads one call may use. Another thread may change that as it runs. With none, it pauses."""

    def __init__(self) -> None:
        self._threads, self._granted = 1, threading.Event()

    def set(self, threads: int) -> None:
        """Sets the number of threads, which takes effect at the call's next layer."""
        if threads:
            self._threads = threads
            self._granted.set()
        else:
            self._granted.clear()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Makes the calling thread follow this share."""
        before, token = torch.get_num_threads(), _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            _thread_setter()(before)

    def _follow(self) -> None:
        self._granted.wait()
        _thread_setter()(self._threads)


def use_one_thread() -> None:
    """Keeps the calling thread's PyTorch operations on that thread, so that they never wait for a core."""
    torch.get_num_threads()  # a thread's first use of PyTorch sets its count
    _thread_setter()(1)


def follow_share() -> None:
    """Takes up the calling thread's share as it is now, if it has one."""
    if share := _current.get():
        share._follow()


@cache
def _thread_setter() -> Callable[[int], object]:
    # OpenMP's count belongs to the calling thread. `torch.set_num_threads` would change later threads' too.
    return getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", lambda _: None)
