"""`Omni`: a compiled model, loaded and ready for requests."""

import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, Unpack

from torch import Tensor

from qwen25_omni_neuron.backends.neuron.cores import Chips
from qwen25_omni_neuron.engine.events import Reply
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options, RequestOptions
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.engine.scheduler import Scheduler
from qwen25_omni_neuron.engine.slots import Slots
from qwen25_omni_neuron.errors import OmniError
from qwen25_omni_neuron.progress import Progress


class Omni:
    """Make one with `Omni.load`, and close it or use it in a `with` block."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._scheduler = Scheduler(Slots(model.settings.max_num_seqs))
        self._host = ThreadPoolExecutor(1, thread_name_prefix="qwen25-omni-vocoder")
        self._close = weakref.finalize(self, _close, self._scheduler, self._host, model)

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
        """Answers a conversation in Qwen's form. With `voice`, the reply is spoken too."""
        self._scheduler.check_open()
        request = Request(self._model, messages, Options.of(**options), self._on_host)
        try:
            self._scheduler.submit(request)
            event = request.events.get()
        finally:
            request.cancelled = True
            self._scheduler.wake()
        if isinstance(event, OmniError):
            raise event
        return event

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _on_host(self, work: Callable[[], Tensor]) -> Future[Tensor]:
        future, wake = self._host.submit(work), self._scheduler.wake
        future.add_done_callback(lambda _: wake())
        return future


def _close(scheduler: Scheduler, host: ThreadPoolExecutor, model: Model) -> None:
    scheduler.close()
    host.shutdown(cancel_futures=True)
    model.close()
