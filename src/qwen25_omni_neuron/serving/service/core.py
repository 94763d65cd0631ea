"""Loads the model, and runs each kind of request on it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any, cast

from qwen25_omni_neuron.api.async_omni import AsyncOmni
from qwen25_omni_neuron.api.stream import AsyncStream
from qwen25_omni_neuron.engine.options import SPEECH_OPTIONS, Options
from qwen25_omni_neuron.engine.outputs import Event, Reply, Scores
from qwen25_omni_neuron.errors import EngineError
from qwen25_omni_neuron.inputs.access import Access
from qwen25_omni_neuron.inputs.prompt.choices import read_choices
from qwen25_omni_neuron.inputs.types import Prompt
from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.metrics import Metrics
from qwen25_omni_neuron.serving.http.records import Record, current
from qwen25_omni_neuron.serving.service.admission import Admission
from qwen25_omni_neuron.serving.service.lifecycle import Lifecycle
from qwen25_omni_neuron.serving.service.media import MediaReader
from qwen25_omni_neuron.serving.smart_turn import SmartTurn, load_smart_turn
from qwen25_omni_neuron.serving.turns import SpokenTurns
from qwen25_omni_neuron.serving.voices import voice_named


class Service:
    """A loaded model, with its life cycle, admission, media reader and metrics."""

    def __init__(self, config: ServerConfig, turns: SpokenTurns | None = None) -> None:
        self.config, self.lifecycle = config, Lifecycle()
        self.turns, self.metrics = turns or SpokenTurns(), Metrics()
        self.access = Access(config.allowed_folders, config.allowed_hosts)
        self.loaded = False
        self.smart_turn: SmartTurn | None = None
        self.created = int(time.time())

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
        self.admission = Admission(self.config, self.info.slots)
        self.media = MediaReader(self.config, self.omni, self.access, self.admission, self.lifecycle)
        if preload:
            try:
                self.media.workers.start()
            except BaseException:
                self.close()
                raise
        self.metrics.waiting.set_function(lambda: self.admission.num_preparing + engine.health().waiting)
        self.metrics.running.set_function(lambda: engine.health().running)
        self.metrics.watch_device(lambda: engine.health().device_seconds)
        self.metrics.watch_cache(engine.cache_usage)
        self.loaded = True
        if self.lifecycle.state == "loading":
            self.lifecycle.state = "ready"

    def close(self) -> None:
        """Ends the media workers and the engine."""
        self.media.workers.close()
        self.omni.engine.close()

    @property
    def health(self) -> str:
        """The state, except that it is "failed" for as long as the media workers cannot be restarted."""
        state = self.lifecycle.state
        return "failed" if state == "ready" and self.media.workers.problem else state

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
        if problem:
            self.lifecycle.fail(problem)
        return problem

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
            with self.admission.preparing():
                prompt, waited = await self.media.build(messages, options, queued)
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
        with self.admission.preparing():
            stream = self.omni.stream_prompt(prompt, options, exact_speech=True, began=time.perf_counter())
            await self._submit(stream)
        async with self._admitted(stream, plays=False) as events:
            yield events

    async def score(self, messages: Any, given: Any, options: Options) -> Scores:
        """Returns how likely each of the `given` choices is as the start of the reply."""
        began = time.perf_counter()
        with ExitStack() as queued:
            with self.admission.preparing():
                choices = await asyncio.to_thread(
                    read_choices, given, self.omni.engine.model.prompts.tokenize
                )
                options.max_new_tokens = choices.longest
                with choices.needing_room():
                    prompt, waited = await self.media.build(messages, options, queued)
                await self._submit(stream := self.omni.score_prompt(prompt, choices, options, began=began))
            async with self._admitted(stream, waited, plays=False) as events:
                queued.close()
                (scores,) = [event async for event in events]
        return cast(Scores, scores)

    @asynccontextmanager
    async def speak(self, text: str, options: Options, speed: float) -> AsyncIterator[AsyncIterator[Event]]:
        """The same as `stream`, for a text that is read aloud."""
        with self.admission.preparing():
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
        prompt_options: dict[str, Any] = self.omni.prompt_options(options) | {"max_new_tokens": None}
        build = partial(self.omni.engine.model.prompts.build, messages, **prompt_options, access=self.access)
        await self.omni.prefill_prompt(await asyncio.to_thread(build), options, session)

    async def _submit(self, stream: AsyncStream) -> None:
        try:
            await self.lifecycle.unless_aborted(stream.submit())
        except BaseException as error:
            stream.close()  # a cancellation can come just after the engine has taken the request
            if isinstance(error, EngineError):
                self.omni.engine.check_open()  # if the engine has died, raise its reason instead
            raise

    @asynccontextmanager
    async def _admitted(
        self, stream: AsyncStream, waited: float = 0, *, plays: bool
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Waits for a slot, and yields the events. With `plays`, the client plays speech as it comes."""
        record = current.get() or Record()
        with self.admission.submitted(stream):
            async with self.admission.limited_wait(waited):
                await self.lifecycle.unless_aborted(stream.admitted())
            record.mark("wait")
            yield self._events(stream, record, plays)

    async def _events(self, stream: AsyncStream, record: Record, plays: bool) -> AsyncIterator[Event]:
        asked = time.perf_counter()
        while event := await self.lifecycle.unless_aborted(anext(stream, None)):
            self.metrics.note(event, record, stream.speed if plays else None, asked)
            yield event
            asked = time.perf_counter()
