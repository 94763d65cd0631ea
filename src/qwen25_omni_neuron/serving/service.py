"""The engine behind coroutines. The server's routes and the batch runner both go through it."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from qwen25_omni_neuron.api.omni import Omni
from qwen25_omni_neuron.api.stream import Stream
from qwen25_omni_neuron.components.settings import SPEECH_COMPONENTS
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import Event, Reply
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.messages.parsing import items_of, parse_messages
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder
from qwen25_omni_neuron.inputs.sources.opening import Access
from qwen25_omni_neuron.inputs.types import Prompt
from qwen25_omni_neuron.serving.chat.turns import SpokenTurns
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.gate import Gate
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.metrics import Metrics
from qwen25_omni_neuron.serving.media_workers.pool import Decoders

Result = TypeVar("Result")


class Service:
    def __init__(self, config: ServerConfig, turns: SpokenTurns | None = None) -> None:
        self.config = config
        self.state = "loading"  # then "ready", and last "stopping" or "failed"
        self.turns, self.metrics = turns or SpokenTurns(), Metrics()
        self.access = Access(config.allowed_folders, config.allowed_hosts)
        self.loaded = False
        self.created = int(time.time())
        self._aborted: asyncio.Future[HttpError] | None = None

    def load(self, *, preload: bool = True) -> None:
        """Blocks for as long as the weights take."""
        self.omni = Omni.load(self.config.compiled, preload=preload, **self.config.load_options)
        model = self.omni._model
        self.model_name = self.config.served_model_name or model.manifest.checkpoint.name
        self.max_model_len = model.settings.max_model_len
        self.voices: list[str] = []
        if set(SPEECH_COMPONENTS) <= set(model.settings.components):
            with suppress(InputError):  # a request for speech will be told why
                self.voices = list(model.voices)
        self.gate = gate = Gate(model.settings.max_num_seqs, self.config)
        self.decoders = Decoders(model.prompts.recipe, self.config)
        self._readers = ThreadPoolExecutor(2 * gate.slots, thread_name_prefix="qwen25-omni-reader")
        self.metrics.waiting.set_function(lambda: gate.inside - gate.running)
        self.metrics.running.set_function(lambda: gate.running)
        self.loaded = True
        if self.state == "loading":
            self.state = "ready"

    def close(self) -> None:
        self.decoders.close()
        self.omni.close()
        self._readers.shutdown(wait=False)

    def check_ready(self) -> None:
        if self.state != "ready":
            reasons = {
                "loading": "is still loading",
                "stopping": "is stopping",
                "failed": "has lost its engine",
            }
            raise HttpError(
                503, f"server_{self.state}", f"The server {reasons[self.state]}. Try again shortly."
            )

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model_name):
            message = f"There is no model {str(name)[:200]!r} here. This server has {self.model_name!r}."
            raise HttpError(404, "model_not_found", message, "model")

    def check_engine(self) -> str | None:
        """Call it now and then. Where the engine has died or hangs, it fails all requests and says why."""
        problem = self.omni._scheduler.problem(self.config.hang_seconds)
        if problem and self.state != "failed":
            self.state = "failed"
            self.abort(HttpError(503, "engine_failed", f"The engine has stopped: {problem}"))
        return problem

    def abort(self, error: HttpError) -> None:
        """Ends every running request with `error`."""
        if not self._abortion().done():
            self._abortion().set_result(error)

    @asynccontextmanager
    async def stream(
        self, messages: Any, options: Options, *, exact_speech: bool
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Leaving the block, for whatever reason, stops the work and frees the slot."""
        async with self._started(messages, options, exact_speech) as stream:
            yield self._events(stream)

    async def generate(self, messages: Any, options: Options) -> Reply:
        async with self._started(messages, options, exact_speech=True) as stream:
            reply = await self._in_thread(lambda: next((e for e in stream if isinstance(e, Reply)), None))
        assert reply is not None
        self.metrics.observe(reply)
        return reply

    @asynccontextmanager
    async def _started(self, messages: Any, options: Options, exact_speech: bool) -> AsyncIterator[Stream]:
        began = time.perf_counter()
        with self.gate.entered():
            build = partial(
                _build_prompt, messages, {**self.omni._prompt_options(options), "access": self.access}
            )
            if items_of(parse_messages(messages)):
                prompt = await self.decode(build)
            else:
                prompt = await asyncio.to_thread(build, self.omni._model.prompts)
            async with self.gate.turn(speaks=options.voice is not None):
                # A stream that nobody takes, as after a cancellation here, closes itself.
                start = partial(self.omni._start, prompt, options, exact_speech=exact_speech, began=began)
                with await self._in_thread(start) as stream:
                    yield stream

    async def _events(self, stream: Stream) -> AsyncIterator[Event]:
        while event := await self._in_thread(partial(next, stream, None)):
            if isinstance(event, Reply):
                self.metrics.observe(event)
            yield event

    async def _in_thread(self, work: Callable[[], Result]) -> Result:
        return await self._unless_aborted(asyncio.get_running_loop().run_in_executor(self._readers, work))

    async def decode(self, job: Callable[[PromptBuilder], Result]) -> Result:
        return await self._unless_aborted(self.decoders.run(job))

    async def _unless_aborted(self, work: Awaitable[Result]) -> Result:
        """A hung engine never returns, so this also waits for `abort`."""
        result, aborted = asyncio.ensure_future(work), self._abortion()
        either: list[asyncio.Future[Any]] = [result, aborted]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if aborted.done():
                error = aborted.result()
                raise HttpError(error.status, error.code, str(error))
            return result.result()
        finally:
            result.cancel()

    def _abortion(self) -> "asyncio.Future[HttpError]":
        self._aborted = self._aborted or asyncio.get_running_loop().create_future()
        return self._aborted


def _build_prompt(messages: Any, options: dict[str, Any], builder: PromptBuilder) -> Prompt:
    return builder.build(messages, **options)
