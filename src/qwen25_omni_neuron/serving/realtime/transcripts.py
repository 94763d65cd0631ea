"""Transcribes the user's words, in the gaps between replies."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

import soxr

from qwen25_omni_neuron.engine.outputs import Reply
from qwen25_omni_neuron.inputs.audio.reading import SAMPLE_RATE
from qwen25_omni_neuron.serving.http.errors import describe
from qwen25_omni_neuron.serving.http.recorder import report
from qwen25_omni_neuron.serving.http.records import current, part_of_session
from qwen25_omni_neuron.serving.realtime.conversation import Conversation
from qwen25_omni_neuron.serving.realtime.events import Outbox
from qwen25_omni_neuron.serving.realtime.items import Item, Part
from qwen25_omni_neuron.serving.realtime.settings import Transcription
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.transcription.formats import as_json
from qwen25_omni_neuron.transcription.pieces import Piece
from qwen25_omni_neuron.transcription.recording import Recording
from qwen25_omni_neuron.transcription.silence import sounding_frames
from qwen25_omni_neuron.transcription.task import checked_task
from qwen25_omni_neuron.transcription.transcript import Transcript

GRACE_SECONDS = 0.2  # a client that commits a turn itself asks for the reply within this time
EVENT = "conversation.item.input_audio_transcription"


class Transcriber:
    """Works through one session's clips in order."""

    def __init__(
        self, service: Service, outbox: Outbox, conversation: Conversation, is_replying: Callable[[], bool]
    ) -> None:
        self._service, self._outbox, self._conversation = service, outbox, conversation
        self._is_replying = is_replying
        self._wanted: dict[Item, Transcription] = {}
        self.task: asyncio.Future[None] | None = None

    def add(self, item: Item, settings: Transcription | None) -> None:
        """Has the item's sound transcribed, if the session asks for that."""
        self._wanted = {each: how for each, how in self._wanted.items() if each in self._conversation.items}
        if settings and _untranscribed(item):
            self._wanted[item] = settings
            if self.task is None or self.task.done():
                self.task = asyncio.ensure_future(self._run())

    def make_way(self) -> None:
        """Gives up its slot, and starts that clip again later, if a reply would otherwise wait for one."""
        if self.task and self._service.demand >= self._service.info.slots and self.task.cancel():
            self.task = asyncio.ensure_future(self._run())

    async def _run(self) -> None:
        while self._wanted:
            await asyncio.sleep(GRACE_SECONDS)
            if self._wanted and not self._is_replying():
                item, settings = next(iter(self._wanted.items()))
                for part in _untranscribed(item):
                    await self._transcribe(item, part, settings)
                self._wanted.pop(item, None)

    async def _transcribe(self, item: Item, part: Part, settings: Transcription) -> None:
        place = {"item_id": item.id, "content_index": item.parts.index(part)}
        current.set(record := part_of_session("transcript"))
        try:
            transcript = await self._transcript(part, settings)
        except Exception as error:
            self._outbox.add(f"{EVENT}.failed", **place, error=describe(error)[1]["error"])
        else:
            record.status, part.text = 200, transcript["text"]
            self._outbox.add(f"{EVENT}.delta", **place, delta=part.text)
            self._outbox.add(f"{EVENT}.completed", **place, transcript=part.text, usage=transcript["usage"])
        report(record, self._service.metrics)  # not if it is cancelled, since it may start again

    async def _transcript(self, part: Part, settings: Transcription) -> dict[str, Any]:
        assert part.media is not None
        piece, service = Piece(0, part.sound_ms * SAMPLE_RATE // 1000), self._service
        task = checked_task(language=settings.language, prompt=settings.prompt)
        if await asyncio.to_thread(_is_silent, part):
            return as_json(Transcript(Recording(task, [], piece.end), {}))
        messages = task.messages(part.media)
        options = task.options(min(piece.max_tokens, service.info.max_model_len // 4))
        async with service.stream(messages, options, exact_speech=True) as events:
            *_, reply = [event async for event in events]
        return as_json(Transcript(Recording(task, [piece], piece.end), {piece: cast(Reply, reply)}))


def _is_silent(part: Part) -> bool:
    assert part.sound_format is not None
    samples = part.sound_format.decode(part.sound) / 2**15
    return not sounding_frames(soxr.resample(samples, part.sound_format.rate, SAMPLE_RATE)).any()


def _untranscribed(item: Item) -> list[Part]:
    return [part for part in item.parts if part.sound and part.text is None]
