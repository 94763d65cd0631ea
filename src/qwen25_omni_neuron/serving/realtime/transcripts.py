"""Transcribes the user's turns."""

import asyncio
import io
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np

from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.inputs.messages.parsing import items_of, parse_messages
from qwen25_omni_neuron.serving.chat.ignored import warnings_field
from qwen25_omni_neuron.serving.http.errors import describe
from qwen25_omni_neuron.serving.http.recorder import report
from qwen25_omni_neuron.serving.http.records import current, part_of_session
from qwen25_omni_neuron.serving.realtime.audio_settings import Transcription
from qwen25_omni_neuron.serving.realtime.items import Item, Part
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


class Transcriber:
    """Works through one session's clips in order, whether or not the history still has them."""

    def __init__(self, state: SessionState, until_reply_begins: Callable[[], Awaitable[None]]) -> None:
        """A clip first awaits `until_reply_begins`, so that it never delays its own reply."""
        self._state, self._until_reply_begins = state, until_reply_begins
        self._waiting: dict[asyncio.Task[None], tuple[dict[str, Any], Part]] = {}  # oldest first

    @property
    def is_busy(self) -> bool:
        """Whether any transcript is still to come."""
        return bool(self._waiting)

    def add(self, item: Item) -> None:
        """Has the item's sound transcribed, if the session asks for that."""
        if not (settings := self._state.settings.transcription):
            return
        for index, part in enumerate(item.parts):
            if part.sound and part.text is None:
                place, earlier = {"item_id": item.id, "content_index": index}, list(self._waiting)[-1:]
                self._waiting[asyncio.create_task(self._run(place, part, settings, earlier))] = place, part

    async def until_room(self) -> None:
        """Waits while too much sound is waiting, as when a client sends a recording faster than it plays."""
        while sum(part.sound_ms for _, part in self._waiting.values()) > MAX_WAITING_MS:
            await asyncio.wait([next(iter(self._waiting))])

    def stop(self, error: Exception | None) -> list[asyncio.Task[None]]:
        """Cancels its tasks, and returns them. With an `error`, each of their transcripts fails."""
        waiting, self._waiting = self._waiting, {}
        for task, (place, _) in waiting.items():
            task.cancel()
            if error:
                self._fail(place, error)
        return list(waiting)

    async def _run(
        self, place: dict[str, Any], part: Part, settings: Transcription, earlier: list[asyncio.Task[None]]
    ) -> None:
        await self._until_reply_begins()
        if earlier:
            await asyncio.wait([earlier.pop()])
        outbox = self._state.outbox
        current.set(record := part_of_session("transcript"))
        try:
            transcript = await self._transcribe(
                part, settings, lambda text: outbox.add(f"{EVENT}.delta", **place, delta=text)
            )
        except Exception as error:
            self._fail(place, error)
        else:
            record.status, part.text, usage = 200, transcript.text, as_json(transcript)["usage"]
            warnings = warnings_field(transcript.warnings)
            outbox.add(f"{EVENT}.completed", **place, transcript=part.text, usage=usage, **warnings)
        finally:
            report(record, self._state.service.metrics)
        del self._waiting[next(iter(self._waiting))]  # this one, since all before it have ended

    def _fail(self, place: dict[str, Any], error: Exception) -> None:
        self._state.outbox.add(f"{EVENT}.failed", **place, error=describe(error)[1]["error"])

    async def _transcribe(
        self, part: Part, settings: Transcription, on_text: Callable[[str], None]
    ) -> Transcript:
        recording, samples = await asyncio.to_thread(self._cut, part, settings)
        request_for = partial(_request_for, recording, samples)
        replies = await transcribe_pieces(
            self._state.service, recording.pieces, request_for, on_text, waits=True
        )
        return Transcript(recording, replies)

    def _cut(self, part: Part, settings: Transcription) -> tuple[Recording, np.ndarray]:
        """Finds the clip's pieces as the transcription route does."""
        assert part.sound_format is not None
        task = checked_task(language=settings.language, prompt=settings.prompt, punctuation=True)
        (item,) = items_of(
            parse_messages([{"role": "user", "content": [part.sound_format.as_part(part.sound)]}])
        )
        recording = decode(item, task, self._state.service.omni.engine.model.prompts, file := io.BytesIO())
        return recording, np.frombuffer(file.getvalue(), np.float32)


def _request_for(recording: Recording, samples: np.ndarray, piece: Piece) -> tuple[Any, Options]:
    task = recording.task
    return task.messages(samples[piece.first : piece.first + piece.count]), task.options(piece.max_tokens)
