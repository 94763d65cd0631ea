"""`Omni`: a compiled model, loaded and ready for requests."""

import os
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Self, Unpack

from torch import Tensor

from qwen25_omni_neuron.api.stream import Stream
from qwen25_omni_neuron.backends.neuron.cores import Chips
from qwen25_omni_neuron.engine.encoding import EncodeJob
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options, RequestOptions
from qwen25_omni_neuron.engine.outputs import Reply
from qwen25_omni_neuron.engine.prefix_cache import Slots
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.engine.scheduler import Scheduler
from qwen25_omni_neuron.engine.stages.embeddings import Encoders
from qwen25_omni_neuron.inputs.embeddings.file import Embedding
from qwen25_omni_neuron.inputs.prompt.counts import TokenCount
from qwen25_omni_neuron.inputs.types import Prompt
from qwen25_omni_neuron.progress import Progress


class Omni:
    """Make one with `Omni.load`, and close it or use it in a `with` block. Any thread may call it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._scheduler = Scheduler(Slots(model.settings.max_num_seqs))
        self._encoders = Encoders(model)
        self._warned: set[str] = set()
        pool = ThreadPoolExecutor(1, thread_name_prefix="qwen25-omni-vocoder")
        self._host = partial(_on_host, pool, self._scheduler)
        self._close = weakref.finalize(self, _close, self._scheduler, pool, model)

    @classmethod
    def load(
        cls,
        compiled: str | os.PathLike[str],
        *,
        weights: str | os.PathLike[str] | None = None,
        lora: str | os.PathLike[str] | None = None,
        chips: Chips | None = None,
        preload: bool | None = None,
        progress: bool = True,
    ) -> Self:
        """Opens a compiled folder, with the weights that it was compiled from or with `weights`.

        `lora` is the folder of a PEFT adapter, which is merged into the weights as they load.

        The Thinker is loaded now, and each other component by the first request that needs it.
        `preload=True` loads all of them now, and `preload=False` none.
        """
        model = Model(compiled, Progress(progress), weights=weights, lora=lora, chips=chips)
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
        began, checked = time.perf_counter(), Options.of(**options)
        prompt = self._model.prompts.build(messages, **self._prompt_options(checked))
        return self._start(prompt, checked, exact_speech=exact_speech, began=began)

    def count(self, messages: Any, **options: Unpack[RequestOptions]) -> TokenCount:
        """The exact tokens of the prompt that `generate` would run with these options. No graph runs."""
        self._scheduler.check_open()
        return self._model.prompts.count(messages, **self._prompt_options(Options.of(**options)))

    def encode(self, item: Any, *, use_audio_in_video: bool = False) -> Embedding:
        """The encoder's output for one item, such as {"type": "image", "image": "duck.jpg"}."""
        self._scheduler.check_open()
        use_sound = Options.of(use_audio_in_video=use_audio_in_video).use_audio_in_video
        job = EncodeJob(self._encoders, self._model.prompts.measure(item, use_audio_in_video=use_sound))
        try:
            self._scheduler.submit(job)
            return job.outcome.result()
        finally:  # Ctrl-C stops the work
            job.cancelled = True
            self._wake()

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prompt_options(self, options: Options) -> dict[str, Any]:
        """The keywords of `PromptBuilder.build`. An unknown voice is refused before any media is read."""
        if options.voice is not None:
            self._model.voice(options.voice)
        return {
            "use_audio_in_video": options.use_audio_in_video,
            "speaking": options.voice is not None,
            "max_new_tokens": options.max_new_tokens,
        }

    def _start(
        self, prompt: Prompt, options: Options, *, exact_speech: bool = False, began: float | None = None
    ) -> Stream:
        """Runs a prompt that was built, in any process, with `_prompt_options(options)`.

        The reply's timings count from `began`, a reading of `time.perf_counter`.
        """
        self._scheduler.check_open()
        request = Request(
            self._model,
            prompt,
            options,
            self._encoders,
            self._host,
            exact_speech=exact_speech,
            began=time.perf_counter() if began is None else began,
            warned=self._warned,
        )
        stream = Stream(request, self._wake)
        self._scheduler.submit(request)
        return stream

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
