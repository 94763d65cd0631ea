"""`AsyncOmni`: the same model as `Omni`, for asyncio."""

import asyncio
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future
from copy import copy
from functools import partial
from typing import Any, Self, Unpack, cast

from qwen25_omni_neuron.api.client import Client
from qwen25_omni_neuron.api.lanes import run_in_lanes
from qwen25_omni_neuron.api.stream import AsyncQueue, AsyncStream
from qwen25_omni_neuron.backends.protocol import Chips
from qwen25_omni_neuron.engine import pipelines
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import (
    Options,
    RequestOptions,
    ScoreOptions,
    SpeechOptions,
    score_options,
    speech_options,
)
from qwen25_omni_neuron.engine.outputs import Reply, Scores
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.inputs.embeddings.file import Embedding
from qwen25_omni_neuron.inputs.messages.types import ContentPart, Messages
from qwen25_omni_neuron.inputs.prompt.choices import Choices
from qwen25_omni_neuron.inputs.prompt.counts import TokenCount
from qwen25_omni_neuron.inputs.types import Prompt
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.transcription.pieces import Piece
from qwen25_omni_neuron.transcription.recording import request_for, sample_file
from qwen25_omni_neuron.transcription.task import TranscriptionOptions, checked_task
from qwen25_omni_neuron.transcription.transcript import Transcript


class AsyncOmni(Client):
    """A loaded model for coroutines. Cancelling a task stops its request, and no request holds a thread."""

    @classmethod
    async def load(
        cls,
        compiled: str | os.PathLike[str],
        *,
        weights: str | os.PathLike[str] | None = None,
        lora: str | os.PathLike[str] | None = None,
        chips: Chips | None = None,
        preload: bool | None = None,
        progress: bool = True,
    ) -> Self:
        """Opens a compiled folder, with the arguments of `Omni.load`."""
        open_model = partial(Model, compiled, Progress(progress), weights=weights, lora=lora, chips=chips)
        omni = cls(await asyncio.to_thread(open_model))
        try:
            await _wait(omni._preload(preload))
        except BaseException:
            await omni.close()
            raise
        return omni

    async def generate(self, messages: Messages, **options: Unpack[RequestOptions]) -> Reply:
        """Answers a conversation. With `voice`, the reply is spoken too."""
        events = [event async for event in self._stream(messages, Options(**options), exact_speech=True)]
        return cast(Reply, events[-1])

    def stream(
        self, messages: Messages, *, exact_speech: bool = False, **options: Unpack[RequestOptions]
    ) -> AsyncStream:
        """Yields the events of `Omni.stream` to `async for`. Bad messages are raised by the first read."""
        return self._stream(messages, Options(**options), exact_speech)

    async def speak(self, text: str, **options: Unpack[SpeechOptions]) -> Reply:
        """Reads a text aloud, word for word. A long one is split at sentences, and its speech is joined."""
        events = [event async for event in self.stream_speech(text, exact_speech=True, **options)]
        return cast(Reply, events[-1])

    def stream_speech(
        self, text: str, *, exact_speech: bool = False, **options: Unpack[SpeechOptions]
    ) -> AsyncStream:
        """Yields the events of `Omni.stream_speech` to `async for`. Bad text is raised by the first read."""
        events = AsyncQueue()
        request, checked = Request(events.put), speech_options(options)

        async def prepare() -> None:
            self.engine.check_open()  # before a thread is used, since a forked child has none
            script, loads = await asyncio.to_thread(self._script, request, text, checked)
            await _wait(loads)
            pipelines.speak(request, self.engine.model, script, checked, exact_speech)

        return AsyncStream(self, request, events, prepare)

    def stream_prompt(
        self,
        prompt: Prompt,
        options: Options,
        *,
        exact_speech: bool,
        began: float,
        session: str | None = None,
    ) -> AsyncStream:
        """Runs a prompt that was built, in any process, with `prompt_options(options)`.

        Its reply has every warning. Its timings count from `began`, a reading of `time.perf_counter`.
        The prompts of one `session` are one conversation, and share their cached rows with no other.
        """
        events = AsyncQueue()
        request = Request(events.put, began, session=session)
        return AsyncStream(
            self, request, events, partial(self._wire_chat, request, prompt, options, exact_speech)
        )

    async def score(
        self, messages: Messages, choices: Sequence[str], **options: Unpack[ScoreOptions]
    ) -> Scores:
        """Returns, in order, how likely each choice is as the start of the reply."""
        self.engine.check_open()  # before a thread is used, since a forked child has none
        began, checked = time.perf_counter(), score_options(options)
        prompt, read = await asyncio.to_thread(self._prompt_and_choices, messages, choices, checked)
        return cast(Scores, await anext(self.score_prompt(prompt, read, checked, began=began)))

    def score_prompt(
        self, prompt: Prompt, choices: Choices, options: Options, *, began: float
    ) -> AsyncStream:
        """Scores a prompt that is already built, like `stream_prompt`. Its only event is the `Scores`."""
        events = AsyncQueue()
        request = Request(events.put, began)

        async def prepare() -> None:
            await _wait(self._load_for_chat(request, prompt, options))
            await asyncio.to_thread(pipelines.score, request, self.engine.model, prompt, choices, options)

        return AsyncStream(self, request, events, prepare)

    async def prefill_prompt(self, prompt: Prompt, options: Options, session: str) -> None:
        """Computes a prompt in the device's idle time, so that a later one of the `session` can reuse it."""
        events = AsyncQueue()
        request = Request(events.put, session=session)

        async def prepare() -> None:
            await _wait(self._load_for_chat(request, prompt, options))
            await asyncio.to_thread(pipelines.prefill, request, self.engine.model, prompt, options)

        await anext(AsyncStream(self, request, events, prepare), None)

    async def transcribe(self, audio: Any, **options: Unpack[TranscriptionOptions]) -> Transcript:
        """Transcribes or translates a recording of any length, as `Omni.transcribe` does."""
        self.engine.check_open()  # before a thread is used, since a forked child has none
        task, model = await asyncio.to_thread(checked_task, **options), self.engine.model
        with sample_file() as file:
            recording = await asyncio.to_thread(self._recording, audio, task, file)
            with model.progress.task("Transcribing", len(recording.pieces), "pieces") as advance:

                async def answer(piece: Piece) -> Reply:
                    stream = self._stream(*request_for(task, piece, file.fileno()), exact_speech=True)
                    *_, reply = [event async for event in stream]
                    advance()
                    return cast(Reply, reply)

                # Twice the slots, so that a prompt is ready whenever one is freed.
                replies = await run_in_lanes(recording.pieces, answer, 2 * model.settings.max_num_seqs)
        return Transcript(recording, replies)

    async def count(self, messages: Messages, **options: Unpack[RequestOptions]) -> TokenCount:
        """Counts the tokens of the prompt that `generate` would run with these options. No graph runs."""
        return await asyncio.to_thread(self._count, messages, Options(**options))

    async def encode(self, item: ContentPart, *, use_audio_in_video: bool | None = None) -> Embedding:
        """Returns the encoder's output for one item, such as {"type": "image", "image": "duck.jpg"}."""
        measured, loads = await asyncio.to_thread(self._measure, item, use_audio_in_video)
        await _wait(loads)
        events = AsyncQueue()
        request = Request(events.put)
        prepare = partial(asyncio.to_thread, pipelines.encode, request, self.engine.model, measured)
        return cast(Embedding, await anext(AsyncStream(self, request, events, prepare)))

    async def close(self) -> None:
        """Ends every request with an `EngineError`, and frees the weights."""
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _stream(self, messages: Messages, options: Options, exact_speech: bool) -> AsyncStream:
        messages, events = copy(messages), AsyncQueue()  # the caller may add a turn before the first read
        request = Request(events.put)

        async def prepare() -> None:
            self.engine.check_open()  # before a thread is used, since a forked child has none
            prompt = await asyncio.to_thread(self._prompt, messages, options)
            await self._wire_chat(request, prompt, options, exact_speech)

        return AsyncStream(self, request, events, prepare)

    async def _wire_chat(
        self, request: Request, prompt: Prompt, options: Options, exact_speech: bool
    ) -> None:
        await _wait(self._load_for_chat(request, prompt, options))
        await asyncio.to_thread(pipelines.chat, request, self.engine.model, prompt, options, exact_speech)


async def _wait(loads: list[Future[Any]]) -> None:
    for load in loads:
        await asyncio.wrap_future(load)
