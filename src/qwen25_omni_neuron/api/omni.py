"""`Omni`: a compiled model, loaded and ready for requests."""

import os
import queue
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, Unpack, cast

from qwen25_omni_neuron.api.client import Client
from qwen25_omni_neuron.api.stream import Stream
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
from qwen25_omni_neuron.engine.request import Request, Sink
from qwen25_omni_neuron.errors import InputError, OmniError
from qwen25_omni_neuron.inputs.embeddings.file import Embedding
from qwen25_omni_neuron.inputs.messages.types import ContentPart, Messages
from qwen25_omni_neuron.inputs.prompt.counts import TokenCount
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.transcription.journal import Journal
from qwen25_omni_neuron.transcription.recording import request_for, sample_file, samples_of
from qwen25_omni_neuron.transcription.task import Task, TranscriptionOptions, checked_task
from qwen25_omni_neuron.transcription.transcript import Transcript


class Omni(Client):
    """A loaded model. Make one with `Omni.load`, and close it or use `with`. Any thread may call it."""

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
        omni = cls(Model(compiled, Progress(progress), weights=weights, lora=lora, chips=chips))
        try:
            _wait(omni._preload(preload))
        except BaseException:
            omni.close()
            raise
        return omni

    def generate(self, messages: Messages, **options: Unpack[RequestOptions]) -> Reply:
        """Answers a conversation. With `voice`, the reply is spoken too."""
        *_, reply = self._stream(messages, Options(**options), exact_speech=True)
        return cast(Reply, reply)

    def stream(
        self, messages: Messages, *, exact_speech: bool = False, **options: Unpack[RequestOptions]
    ) -> Stream:
        """Yields the same reply as it is made. Its speech starts at once, and is very near to `generate`'s.

        With `exact_speech` it equals that of `generate`, and starts only after the last code.
        """
        return self._stream(messages, Options(**options), exact_speech)

    def speak(self, text: str, **options: Unpack[SpeechOptions]) -> Reply:
        """Reads a text aloud, word for word. A long one is split at sentences, and its speech is joined."""
        *_, reply = self.stream_speech(text, exact_speech=True, **options)
        return cast(Reply, reply)

    def stream_speech(
        self, text: str, *, exact_speech: bool = False, **options: Unpack[SpeechOptions]
    ) -> Stream:
        """Yields the reply of `speak` as it is made, in the events of `stream`."""
        events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        request, checked = Request(events.put), speech_options(options)
        script, loads = self._script(request, text, checked)
        _wait(loads)
        pipelines.speak(request, self.engine.model, script, checked, exact_speech)
        return self._submitted(request, events)

    def generate_batch(
        self, conversations: Iterable[Messages], **options: Unpack[RequestOptions]
    ) -> list[Reply | InputError]:
        """Answers many conversations with the same options, and keeps every slot busy.

        Returns a result for each, in order. A bad one gets its `InputError`, and the rest go on.
        """
        checked, todo = Options(**options), list(conversations)
        if todo and all(isinstance(each, str | Mapping) for each in todo):
            problem = "generate_batch takes a list of conversations, and each is a list of messages."
            raise InputError(f"{problem} For one conversation, call generate.", code="invalid_message")
        self.prompt_options(checked)  # a wrong voice is no fault of one conversation
        results: dict[int, Reply | InputError] = {}
        self._answer_all(
            lambda index: (todo[index], checked), results.__setitem__, len(todo), "Answering", "conversations"
        )
        return [results[index] for index in range(len(todo))]

    def score(self, messages: Messages, choices: Sequence[str], **options: Unpack[ScoreOptions]) -> Scores:
        """Returns, in order, how likely each choice is as the start of the reply."""
        events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        request, checked = Request(events.put), score_options(options)
        prompt, read = self._prompt_and_choices(messages, choices, checked)
        _wait(self._load_for_chat(request, prompt, checked))
        pipelines.score(request, self.engine.model, prompt, read, checked)
        return cast(Scores, next(self._submitted(request, events)))

    def transcribe(self, audio: Any, **options: Unpack[TranscriptionOptions]) -> Transcript:
        """Transcribes or translates a recording of any length, and keeps every slot busy.

        `audio` is whatever an audio item takes, such as a path, a URL, bytes or samples.
        """
        return self.run_transcription(audio, checked_task(**options))

    def run_transcription(self, audio: Any, task: Task, journal: Journal | None = None) -> Transcript:
        """The same as `transcribe`, with options that are checked already. It resumes from `journal`."""
        with sample_file() as file:
            recording = self._recording(audio, task, file)
            samples = partial(samples_of, descriptor=file.fileno())
            replies = {
                piece: reply
                for piece in recording.pieces
                if journal and (reply := journal.find(samples(piece)))
            }
            left = [piece for piece in recording.pieces if piece not in replies]

            def keep(index: int, result: Reply | InputError) -> None:
                if isinstance(result, InputError):
                    raise result
                replies[left[index]] = result
                if journal:
                    journal.add(left[index], samples(left[index]), result)

            label = (
                f"Reusing {len(replies):,} pieces, and transcribing the rest" if replies else "Transcribing"
            )
            self._answer_all(
                lambda index: request_for(task, left[index], file.fileno()), keep, len(left), label, "pieces"
            )
        return Transcript(recording, replies)

    def count(self, messages: Messages, **options: Unpack[RequestOptions]) -> TokenCount:
        """Counts the tokens of the prompt that `generate` would run with these options. No graph runs."""
        return self._count(messages, Options(**options))

    def encode(self, item: ContentPart, *, use_audio_in_video: bool | None = None) -> Embedding:
        """Returns the encoder's output for one item, such as {"type": "image", "image": "duck.jpg"}."""
        measured, loads = self._measure(item, use_audio_in_video)
        _wait(loads)
        events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        pipelines.encode(request := Request(events.put), self.engine.model, measured)
        return cast(Embedding, next(self._submitted(request, events)))

    def close(self) -> None:
        """Ends every request with an `EngineError`, and frees the weights."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer_all(
        self,
        request: Callable[[int], tuple[Messages, Options]],
        keep: Callable[[int, Reply | InputError], None],
        total: int,
        label: str,
        unit: str,
    ) -> None:
        """Runs `total` requests, building only a few at a time, and passes each result to `keep`."""
        model, done = self.engine.model, 0
        running: dict[int, Request] = {}
        endings: queue.SimpleQueue[tuple[int, Reply | OmniError]] = queue.SimpleQueue()

        def on_event(index: int, event: Any) -> None:
            if isinstance(event, Reply | OmniError):
                endings.put((index, event))

        with model.progress.task(label, total, unit) as advance:
            try:
                while done < total:
                    index = done + len(running)
                    # Twice the slots, so that a prompt is ready whenever one is freed.
                    if index < total and len(running) < 2 * model.settings.max_num_seqs and endings.empty():
                        try:
                            running[index] = self._chat(*request(index), True, partial(on_event, index))
                            self.engine.submit(running[index])
                            continue
                        except InputError as error:
                            keep(index, error.with_traceback(None))  # a traceback would keep the media alive
                    else:
                        index, ending = endings.get()
                        if not isinstance(ending, Reply | InputError):
                            raise ending
                        del running[index]
                        keep(index, ending)
                    done += 1
                    advance()
            finally:
                for each in running.values():
                    self.engine.abort(each)

    def _stream(self, messages: Messages, options: Options, exact_speech: bool) -> Stream:
        events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        return self._submitted(self._chat(messages, options, exact_speech, events.put), events)

    def _chat(self, messages: Messages, options: Options, exact_speech: bool, sink: Sink) -> Request:
        request = Request(sink)
        prompt = self._prompt(messages, options)
        _wait(self._load_for_chat(request, prompt, options))
        pipelines.chat(request, self.engine.model, prompt, options, exact_speech)
        return request

    def _submitted(self, request: Request, events: "queue.SimpleQueue[Any]") -> Stream:
        stream = Stream(self, request, events)  # first, so that Ctrl-C just after the submit stops the work
        self.engine.submit(request)
        return stream


def _wait(loads: list[Future[Any]]) -> None:
    for load in loads:
        load.result()
