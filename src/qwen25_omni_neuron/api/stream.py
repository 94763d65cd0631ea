"""The reader's end of a request."""

from collections.abc import Callable
from typing import Self

from qwen25_omni_neuron.engine.outputs import Event, Reply
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.errors import OmniError


class Stream:
    """Yields `TextDelta` and `AudioChunk`, and last the `Reply`.

    Closing it, from any thread, or dropping it, stops the work and frees the slot.
    """

    def __init__(self, request: Request, wake: Callable[[], None]) -> None:
        self._request, self._wake = request, wake

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            event = None if self._request.cancelled else self._request.outbox.take()
            if event is None:
                raise StopIteration
            if isinstance(event, OmniError):
                raise event
        except BaseException:  # Ctrl-C too
            self.close()
            raise
        if isinstance(event, Reply):
            self.close()
        else:
            self._wake()  # the DiT may be waiting for this reader
        return event

    def close(self) -> None:
        if not self._request.cancelled:
            self._request.cancelled = True
            self._request.outbox.end(None)  # wakes a reader in another thread
            self._wake()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
