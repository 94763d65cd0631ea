"""Buffers sources that can be read only once, such as pipes, so that a video can be opened many times."""

import io
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO

from qwen25_omni_neuron.inputs.refusals import Named, check_bytes

CHUNK = 2**20
_IN_MEMORY = 4 * 2**20  # a larger copy goes to a file with no name


class Copy:
    """Bytes kept in memory or in a temporary file, for any number of readers."""

    def __init__(self, item: Named, chunks: Iterable[bytes], limit: int) -> None:
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()
        close = weakref.finalize(self, self._file.close)
        self.size = 0
        try:
            for chunk in chunks:
                self.size += len(chunk)
                check_bytes(item, self.size, limit)
                self._file.write(chunk)
            self._file.flush()  # or a full disk would show later, as a damaged file
        except BaseException:
            close()  # a traceback would hold the space
            raise

    def open(self) -> BinaryIO:
        """Returns a reader with a position of its own."""
        return io.BufferedReader(_Reader(self))

    def read_at(self, position: int, count: int) -> bytes:
        """Reads up to `count` bytes from `position`. Any thread may call it."""
        with self._lock:
            self._file.seek(position)
            return self._file.read(count)


class _Reader(io.RawIOBase):
    def __init__(self, copy: Copy) -> None:
        self._copy, self._position = copy, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._copy.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._copy.read_at(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    copy: Copy | None = None


_SLOTS: weakref.WeakKeyDictionary[Any, _Slot] = weakref.WeakKeyDictionary()


def lock_of(owner: Any) -> threading.Lock:
    """The lock to hold while moving the position of a caller's file, which other threads may share."""
    return _SLOTS.setdefault(owner, _Slot()).lock


def open_once(owner: Any, make: Callable[[], Copy]) -> BinaryIO:
    """Opens a copy that is made at the first call and lasts as long as its owner."""
    slot = _SLOTS.setdefault(owner, _Slot())
    with slot.lock:
        slot.copy = slot.copy or make()
        return slot.copy.open()
