"""Transcribes the user's turns."""

import asyncio
import io
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.inputs.messages.parsing import parse_part
from qwen25_omni_neuron.serving.chat.ignored import warnings_field
from qwen25_omni_neuron.serving.http.errors import describe
from qwen25_omni_neuron.serving.http.recorder import report
from qwen25_omni_neuron.serving.http.records import current, part_of_session
from qwen25_omni_neuron.serving.realtime.audio_settings import Transcription
from qwen25_omni_neuron.serving.realtime.items import MessageItem, Part
from qwen25_omni_neuron.serving.realtime.reading import MAX_CLIP_MS
from qwen25_omni_neuron.serving.realtime.state import SessionState
from qwen25_omni_neuron.serving.transcription.run import transcribe_pieces
from qwen25_omni_neuron.transcription.formats import as_json
from qwen25_omni_neuron.transcription.pieces import Piece
from qwen25_omni_neuron.transcription.recording import Recording, decode
from qwen25_omni_neuron.transcription.task import checked_task
from qwen25_omni_neuron.transcription.transcript import Transcript

MAX_WAITING_MS = 2 * MAX_CLIP_MS  # of sound. Past this, the client's next event waits.
EVENT = "conversation.item.input_audio_transcription"


@dataclass(eq=False)
class _Job:
    """One clip's transcript, from its commit to its last event."""

    place: dict[str, Any]  # the fields that name it in an event
    part: Part
    task: asyncio.Task[None] = field(init=False)
    has_started: bool = False
    unsent: str = ""  # text that waits for the transcripts before it
    ending: tuple[str, dict[str, Any]] | None = None  # the last event's name and fields


class Transcriber:
    """Transcribes one session's clips side by side, and sends their events in order.

    A clip is transcribed whether or not the history still has it.
    """

    def __init__(self, state: SessionState, until_reply_begins: Callable[[], Awaitable[None]]) -> None:
        """A clip first awaits `until_reply_begins`, so that it never delays its own reply."""
        self._state, self._until_reply_begins = state, until_reply_begins
        self._jobs = deque[_Job]()
        self._lanes = asyncio.Semaphore(max(1, state.service.info.slots - 1))  # one slot is for its reply

    @property
    def is_busy(self) -> bool:
        """Whether any transcript is still to come."""
        return bool(self._jobs)

    def add(self, item: MessageItem) -> None:
        """Has the item's sound transcribed, if the session asks for that."""
        if not (settings := self._state.settings.transcription):
            return
        for index, part in enumerate(item.parts):
            if part.sound and part.text is None:
                self._jobs.append(job := _Job({"item_id": item.id, "content_index": index}, part))
                job.task = asyncio.create_task(self._run(job, settings))

    async def until_caught_up(self) -> None:
        """Waits for every started transcript except the newest.

        The engine runs a starting voice before text, so with quick turns transcripts would fall behind.
        """
        if older := [job.task for job in self._jobs if job.has_started][:-1]:
            await asyncio.wait(older)

    async def until_room(self) -> None:
        """Waits while too much sound is waiting, as when a client sends a recording faster than it plays."""
        while sum(job.part.sound_ms for job in self._jobs) > MAX_WAITING_MS:
            await asyncio.wait([self._jobs[0].task])

    def stop(self, error: Exception | None) -> list[asyncio.Task[None]]:
        """Cancels its tasks, and returns them. With an `error`, each transcript that is not done fails."""
        tasks = [job.task for job in self._jobs]
        for job in self._jobs:
            job.task.cancel()
            if error:
                job.ending = job.ending or _failure(error)
        self._send()
        return tasks

    def fail(self, item_id: str, error: Exception) -> None:
        """Tells the client that a turn which was never added gets no transcript. Call `stop` first."""
        if self._state.settings.transcription:
            self._state.output_queue.add(
                f"{EVENT}.failed", item_id=item_id, content_index=0, **_failure(error)[1]
            )

    async def _run(self, job: _Job, settings: Transcription) -> None:
        def on_text(text: str) -> None:
            job.unsent += text
            self._send()

        await self._until_reply_begins()
        job.has_started = True
        current.set(record := part_of_session("transcript"))
        try:
            async with self._lanes:
                transcript = await self._transcribe(job.part, settings, on_text)
            record.status, job.part.text = 200, transcript.text
            fields = {"transcript": transcript.text, "usage": as_json(transcript)["usage"]}
            job.ending = "completed", fields | warnings_field(transcript.warnings)
        except Exception as error:
            job.ending = _failure(error)
        finally:
            report(record, self._state.service.metrics)
        self._send()

    def _send(self) -> None:
        """Sends what the oldest transcript has, and the next one's if that has ended."""
        while self._jobs:
            job, output_queue = self._jobs[0], self._state.output_queue
            if job.unsent:
                output_queue.add(f"{EVENT}.delta", **job.place, delta=job.unsent)
                job.unsent = ""
            if not job.ending:
                return
            output_queue.add(f"{EVENT}.{job.ending[0]}", **job.place, **job.ending[1])
            self._jobs.popleft()

    async def _transcribe(
        self, part: Part, settings: Transcription, on_text: Callable[[str], None]
    ) -> Transcript:
        recording, samples = await asyncio.to_thread(self._cut, part, settings)

        def request_of(piece: Piece) -> tuple[Any, Options]:
            return recording.task.request(piece, samples[piece.first : piece.first + piece.count])

        replies = await transcribe_pieces(
            self._state.service, recording.pieces, request_of, on_text, waits=True
        )
        return Transcript(recording, replies)

    def _cut(self, part: Part, settings: Transcription) -> tuple[Recording, np.ndarray]:
        """Finds the clip's pieces as the transcription route does."""
        assert part.sound_format is not None
        task = checked_task(language=settings.language, prompt=settings.prompt, punctuation=True)
        item = parse_part(part.sound_format.as_part(part.sound), "item")
        assert not isinstance(item, str)
        recording = decode(item, task, self._state.service.omni.engine.model.prompts, file := io.BytesIO())
        return recording, np.frombuffer(file.getvalue(), np.float32)


def _failure(error: Exception) -> tuple[str, dict[str, Any]]:
    return "failed", {"error": describe(error)[1]["error"]}
