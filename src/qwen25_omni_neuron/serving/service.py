"""The engine behind coroutines. The server's routes and the batch runner both go through it."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar, cast

from qwen25_omni_neuron.api.async_omni import AsyncOmni
from qwen25_omni_neuron.api.stream import AsyncStream
from qwen25_omni_neuron.engine.options import SPEECH_OPTIONS, Options
from qwen25_omni_neuron.engine.outputs import AudioChunk, Event, Reply, Scores
from qwen25_omni_neuron.errors import EngineError
from qwen25_omni_neuron.inputs.access import Access
from qwen25_omni_neuron.inputs.messages.defaults import with_defaults
from qwen25_omni_neuron.inputs.messages.parsing import Item, items_of, parse_messages
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder
from qwen25_omni_neuron.inputs.prompt.choices import read_choices
from qwen25_omni_neuron.inputs.prompt.counts import TokenCount
from qwen25_omni_neuron.inputs.prompt.media import Prepared
from qwen25_omni_neuron.inputs.types import Prompt
from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.metrics import Metrics
from qwen25_omni_neuron.serving.http.records import Record, current
from qwen25_omni_neuron.serving.media_workers.backlog import Backlog
from qwen25_omni_neuron.serving.media_workers.downloads import Downloads
from qwen25_omni_neuron.serving.media_workers.pool import MediaWorkers, NotBriefError
from qwen25_omni_neuron.serving.smart_turn import SmartTurn, load_smart_turn
from qwen25_omni_neuron.serving.turns import SpokenTurns
from qwen25_omni_neuron.serving.voices import voice_named

Result = TypeVar("Result")
_NOT_READY = {"loading": "is still loading", "stopping": "is stopping", "failed": "has lost its engine"}


class Service:
    """A loaded model with its queue limits, media workers and metrics."""

    def __init__(self, config: ServerConfig, turns: SpokenTurns | None = None) -> None:
        self.config = config
        self.state = "loading"  # then "ready", and last "stopping" or "failed"
        self.turns, self.metrics = turns or SpokenTurns(), Metrics()
        self.access = Access(config.allowed_folders, config.allowed_hosts)
        self._downloads = Downloads(self.access)
        # Spoken requests have their own, so that text can pass those that wait for a voice.
        self._backlogs = {
            speaks: Backlog(config.decode_workers, config.long_decodes) for speaks in (False, True)
        }
        self.loaded = False
        self.smart_turn: SmartTurn | None = None
        self.created = int(time.time())
        self._preparing = 0
        self._streams: set[AsyncStream] = set()
        self._aborted: asyncio.Future[HttpError] | None = None

    def load(self, *, preload: bool = True) -> None:
        """Loads the model and warms the media workers. Without `preload`, each part waits for its first use.

        It blocks, so call it outside any event loop.
        """
        if preload:  # first, so that a wrong folder is refused at once
            self.smart_turn = load_smart_turn(self.config.turn_model)
        self.omni = asyncio.run(
            AsyncOmni.load(self.config.compiled, preload=preload, **self.config.load_options)
        )
        engine = self.omni.engine
        self.info = engine.info()
        if (self.config.max_new_tokens or 0) >= self.info.max_model_len:
            log.warning(
                "--max-new-tokens fills the context of %d tokens, so a chat request that sets no limit is "
                "refused. Lower it.",
                self.info.max_model_len,
            )
        self.model_names = self.config.model_names or [self.info.name]
        self.model_name = self.model_names[0]
        engine.max_voices = self.config.max_voices or self.info.slots
        self.media_workers = MediaWorkers(engine.model.prompts.recipe, self.config)
        if preload:
            try:
                self.media_workers.start()
            except BaseException:
                self.close()
                raise
        self.metrics.waiting.set_function(lambda: self._preparing + engine.health().waiting)
        self.metrics.running.set_function(lambda: engine.health().running)
        self.metrics.watch_device(lambda: engine.health().device_seconds)
        self.metrics.watch_cache(engine.cache_usage)
        self.loaded = True
        if self.state == "loading":
            self.state = "ready"

    def close(self) -> None:
        """Ends the media workers and the engine."""
        self.media_workers.close()
        self.omni.engine.close()

    @property
    def health(self) -> str:
        """The state, except that it is "failed" for as long as the media workers cannot be restarted."""
        return "failed" if self.state == "ready" and self.media_workers.problem else self.state

    def check_ready(self) -> None:
        """Refuses a request with 503 unless the server is ready."""
        if self.state != "ready":
            message = f"The server {_NOT_READY[self.state]}. Try again shortly."
            raise HttpError(503, f"server_{self.state}", message)

    def check_model(self, name: str | None) -> None:
        """Refuses a request for another model with 404."""
        if name not in (None, *self.model_names):
            served = ", ".join(map(repr, self.model_names))
            message = f"There is no model {str(name)[:200]!r} here. This server has {served}."
            raise HttpError(404, "model_not_found", message, "model")

    def options(self, **given: Any) -> Options:
        """Checks a request's options. None takes the server's default, and OpenAI's voices become ours."""
        given = {name: value for name, value in given.items() if value is not None}
        if isinstance(given.get("voice"), str):
            given["voice"] = voice_named(given["voice"], self.info.voices)
        return Options(**self.config.with_defaults(given))

    def check_engine(self) -> str | None:
        """If the engine has died or hangs, fails all requests and returns why. Call it regularly."""
        health, limit = self.omni.engine.health(), self.config.hang_seconds
        problem = (
            f"one step has taken more than {limit:g} s." if health.busy_seconds > limit else health.problem
        )
        if problem and self.state != "failed":
            self.state = "failed"
            self.abort(HttpError(503, "engine_failed", f"The engine has stopped: {problem}"))
        return problem

    def abort(self, error: HttpError) -> None:
        """Ends every running request with `error`."""
        if not self._abortion().done():
            self._abortion().set_result(error)

    @property
    def demand(self) -> int:
        """How many requests hold a slot or will need one."""
        return self._preparing + sum(not stream.slot_freed for stream in self._streams)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Counts a request whose input is being read. Refuses it if the queue is full."""
        if self.demand >= self.info.slots + self.config.max_queue:
            raise HttpError(
                429, "queue_full", f"The queue of {self.config.max_queue} is full. Try again shortly."
            )
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    @asynccontextmanager
    async def stream(
        self,
        messages: Any,
        options: Options,
        *,
        exact_speech: bool,
        session: str | None = None,
        speed: float = 1,
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Yields a request's events once the engine has admitted it. Leaving the block stops the work.

        `speed` is how fast its speech will be played.
        """
        began = time.perf_counter()
        with ExitStack() as queued:
            with self.preparing():
                prompt, waited = await self.unless_aborted(self._build(messages, options, queued))
                stream = self.omni.stream_prompt(
                    prompt, options, exact_speech=exact_speech, began=began, session=session
                )
                stream.speed = speed
                await self._submit(stream)
            async with self._admitted(stream, waited, plays=not exact_speech) as events:
                queued.close()
                yield events

    @asynccontextmanager
    async def stream_prompt(self, prompt: Prompt, options: Options) -> AsyncIterator[AsyncIterator[Event]]:
        """The same as `stream`, for a prompt of text that has been built."""
        with self.preparing():
            stream = self.omni.stream_prompt(prompt, options, exact_speech=True, began=time.perf_counter())
            await self._submit(stream)
        async with self._admitted(stream, plays=False) as events:
            yield events

    async def score(self, messages: Any, given: Any, options: Options) -> Scores:
        """Returns how likely each of the `given` choices is as the start of the reply."""
        began = time.perf_counter()
        with ExitStack() as queued:
            with self.preparing():
                choices = await asyncio.to_thread(
                    read_choices, given, self.omni.engine.model.prompts.tokenize
                )
                options.max_new_tokens = choices.longest
                with choices.needing_room():
                    prompt, waited = await self.unless_aborted(self._build(messages, options, queued))
                await self._submit(stream := self.omni.score_prompt(prompt, choices, options, began=began))
            async with self._admitted(stream, waited, plays=False) as events:
                queued.close()
                (scores,) = [event async for event in events]
        return cast(Scores, scores)

    @asynccontextmanager
    async def speak(self, text: str, options: Options, speed: float) -> AsyncIterator[AsyncIterator[Event]]:
        """The same as `stream`, for a text that is read aloud."""
        with self.preparing():
            given = {name: getattr(options, name) for name in SPEECH_OPTIONS}
            stream = self.omni.stream_speech(text, **given)
            stream.speed = speed
            await self._submit(stream)
        async with self._admitted(stream, plays=True) as events:
            yield events

    async def generate(self, messages: Any, options: Options) -> Reply:
        """Returns the whole reply, with the exact speech."""
        async with self.stream(messages, options, exact_speech=True) as events:
            *_, reply = [event async for event in events]
        return cast(Reply, reply)

    async def prefill(self, messages: Any, options: Options, session: str) -> None:
        """Computes the prompt of a turn that is still being spoken. Its media must have been read."""
        prompt_options = self.omni.prompt_options(options) | {"max_new_tokens": None}
        build = partial(_build_prompt, messages, prompt_options, self.access, self.omni.engine.model.prompts)
        await self.omni.prefill_prompt(await asyncio.to_thread(build), options, session)

    async def count(self, messages: Any, options: Options) -> TokenCount:
        """Counts the tokens of the prompt that `stream` would run, even if they do not fit."""
        with self.preparing():
            prompt_options = self.omni.prompt_options(options)
            messages, items = await self._with_media_defaults(messages)
            count = partial(_count_prompt, messages, prompt_options)
            if not items:
                return await asyncio.to_thread(count, self.access, self.omni.engine.model.prompts)
            return await self.decode(items, count)

    async def _with_media_defaults(self, messages: Any) -> tuple[Any, list[Item]]:
        """Returns the messages with the server's `max_pixels`, and their media that is yet to be read."""
        items = items_of(await asyncio.to_thread(parse_messages, messages, self.access))
        items = [item for item in items if not isinstance(item.source, Prepared)]
        if items and self.config.max_pixels:
            messages = await asyncio.to_thread(with_defaults, messages, max_pixels=self.config.max_pixels)
        return messages, items

    async def _build(self, messages: Any, options: Options, queued: ExitStack) -> tuple[Prompt, float]:
        """Returns the prompt, and the seconds spent waiting. Its media is backlog until `queued` closes."""
        prompt_options = self.omni.prompt_options(options)
        messages, items = await self._with_media_defaults(messages)
        build = partial(_build_prompt, messages, prompt_options)
        if not items:
            return await asyncio.to_thread(build, self.access, self.omni.engine.model.prompts), 0
        backlog, waited = self._backlogs[options.voice is not None], 0.0

        async def attempt(access: Access, long: bool) -> tuple[Prompt, float]:
            nonlocal waited
            async with AsyncExitStack() as turn:
                arrived = time.perf_counter()
                async with self._limited_wait(waited):
                    await turn.enter_async_context(backlog.turn(long))
                waited += time.perf_counter() - arrived
                prompt = await self.media_workers.attempt(partial(build, access), long)
                queued.enter_context(backlog.holding(prompt.media_bytes))
            return prompt, waited

        async with self._downloads.fetched(items) as access:
            with suppress(NotBriefError):  # its turn is given up, so that short work can pass
                return await attempt(access, long=False)
            return await attempt(access, long=True)

    async def _submit(self, stream: AsyncStream) -> None:
        try:
            await self.unless_aborted(stream.submit())
        except BaseException as error:
            stream.close()  # a cancellation can come just after the engine has taken the request
            if isinstance(error, EngineError):
                self.omni.engine.check_open()  # an engine that has just died knows why; its model only closed
            raise

    @asynccontextmanager
    async def _admitted(
        self, stream: AsyncStream, waited: float = 0, *, plays: bool
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """`plays` says that the client may play the speech as it comes."""
        record = current.get() or Record()
        self._streams.add(stream)
        try:
            async with self._limited_wait(waited):
                await self.unless_aborted(stream.admitted())
            record.mark("wait")
            yield self._events(stream, record, plays)
        finally:
            stream.close()
            self._streams.remove(stream)

    @asynccontextmanager
    async def _limited_wait(self, waited: float = 0) -> AsyncIterator[None]:
        """Ends the block with 429 once the request's waits add up to the limit."""
        limit = self.config.max_wait_seconds
        try:
            async with asyncio.timeout(limit - waited):
                yield
        except TimeoutError:
            raise HttpError(
                429, "queue_timeout", f"No turn came within {limit:g} s. Try again shortly."
            ) from None

    async def _events(self, stream: AsyncStream, record: Record, plays: bool) -> AsyncIterator[Event]:
        asked = time.perf_counter()
        while event := await self.unless_aborted(anext(stream, None)):
            record.note(event)
            if isinstance(event, Reply | Scores):
                self.metrics.observe(event)
            elif isinstance(event, AudioChunk) and plays:
                seconds = len(event.audio) / event.sample_rate / stream.speed
                self.metrics.dry.inc(record.play(seconds, asked, time.perf_counter()))
            yield event
            asked = time.perf_counter()

    async def decode(
        self, items: list[Item], job: Callable[[Access, PromptBuilder], Result], allowances: int = 1
    ) -> Result:
        """Downloads the items' URLs, and then runs `job` as `MediaWorkers.run` does."""

        async def download_and_run() -> Result:
            async with self._downloads.fetched(items) as access:
                return await self.media_workers.run(partial(job, access), allowances)

        return await self.unless_aborted(download_and_run())

    async def unless_aborted(self, work: Awaitable[Result]) -> Result:
        """Awaits `work`, or raises the error given to `abort`, since a hung engine never returns."""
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


def _build_prompt(messages: Any, options: dict[str, Any], access: Access, builder: PromptBuilder) -> Prompt:
    return builder.build(messages, **options, access=access)


def _count_prompt(
    messages: Any, options: dict[str, Any], access: Access, builder: PromptBuilder
) -> TokenCount:
    return builder.count(messages, **options, access=access)
