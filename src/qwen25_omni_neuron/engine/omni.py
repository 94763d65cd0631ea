"""`Omni`: a compiled model, loaded and ready for requests."""

import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Self, Unpack

from torch import Tensor

from qwen25_omni_neuron.backends.neuron.cores import Chips
from qwen25_omni_neuron.engine.events import Reply
from qwen25_omni_neuron.engine.media_cache import MediaCache
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options, RequestOptions
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.engine.scheduler import Scheduler
from qwen25_omni_neuron.engine.slots import Slots
from qwen25_omni_neuron.engine.stream import Stream
from qwen25_omni_neuron.progress import Progress


class Omni:
    """Make one with `Omni.load`, and close it or use it in a `with` block. Any thread may call it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._scheduler = Scheduler(Slots(model.settings.max_num_seqs))
        self._media = MediaCache()
        pool = ThreadPoolExecutor(1, thread_name_prefix="qwen25-omni-vocoder")
        self._host = partial(_on_host, pool, self._scheduler)
        self._close = weakref.finalize(self, _close, self._scheduler, pool, model)

    @classmethod
    def load(
        cls,
        compiled: str | os.PathLike[str],
        *,
        weights: str | os.PathLike[str] | None = None,
        chips: Chips | None = None,
        preload: bool | None = None,
        progress: bool = True,
    ) -> Self:
        """Opens a compiled folder, with the weights that it was compiled from or with `weights`.

        The Thinker is loaded now, and each other component by the first request that needs it.
        `preload=True` loads all of them now, and `preload=False` none.
        """
        model = Model(compiled, Progress(progress), weights=weights, chips=chips)
        omni = cls(model)
        names = model.settings.components if preload else ("thinker",) if preload is None else ()
        try:
            for name in (*names, *(["vocoder"] if "dit" in names else [])):
                model.runner(name)
        except BaseException:
            omni.close()
            raise
        return omni

    def generate(self, messages: Any, **options: Unpack[RequestOptions]) -> Reply:
        """Answers a conversation in Qwen's form. With `voice`, the reply is spoken too, exactly."""
        return next(
            event for event in self.stream(messages, exact_speech=True, **options) if isinstance(event, Reply)
        )

    def stream(
        self, messages: Any, *, exact_speech: bool = False, **options: Unpack[RequestOptions]
    ) -> Stream:
        """The same reply as it is made. The speech starts at once, and closely approximates `generate`'s.

        With `exact_speech` it equals that of `generate`, and starts only after the last code.
        """
        self._scheduler.check_open()
        request = Request(
            self._model, messages, Options.of(**options), self._media, self._host, exact_speech=exact_speech
        )
        stream = Stream(request, self._wake)
        self._scheduler.submit(request)
        return stream

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wake(self) -> None:
        """A bound method, so that an open stream keeps its model loaded."""
        self._scheduler.wake()


def _on_host(pool: ThreadPoolExecutor, scheduler: Scheduler, work: Callable[[], Tensor]) -> Future[Tensor]:
    future = pool.submit(work)
    future.add_done_callback(lambda _: scheduler.wake())
    return future


def _close(scheduler: Scheduler, host: ThreadPoolExecutor, model: Model) -> None:
    scheduler.close()
    host.shutdown(cancel_futures=True)
    model.close()
