"""Transcribes a recording of any length, piece by piece."""

import asyncio
import re
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from fastapi.responses import PlainTextResponse, Response

from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import Reply
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.responses import json_response
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.serving.transcription.recording import Piece, Recording, decoded
from qwen25_omni_neuron.serving.transcription.request import TranscriptionFields

CUT_HEADER, DAMAGED_HEADER = "X-Transcript-Cut", "X-Recording-Damaged"
POLL_SECONDS = 0.05
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]{2}")  # Thai, Japanese, Chinese


@dataclass(frozen=True)
class Transcript:
    """The model's reply to each piece of a recording."""

    replies: dict[Piece, Reply]  # in the recording's order
    warnings: list[str] = field(default_factory=list)  # about the recording

    @property
    def text(self) -> str:
        """The pieces' texts, joined with spaces unless their script has none."""
        joined = ""
        for text in filter(None, (reply.text.strip() for reply in self.replies.values())):
            joined += text if not joined or _UNSPACED.match(joined[-1] + text[0]) else f" {text}"
        return joined

    @property
    def cut(self) -> list[Piece]:
        """The pieces in which the model reached its limit of tokens."""
        return [piece for piece, reply in self.replies.items() if reply.finish_reason == "length"]

    def as_json(self) -> dict[str, Any]:
        """Returns OpenAI's body, with `cut` if any piece was cut, and any `warnings`."""
        usages = [reply.usage for reply in self.replies.values()]
        read = sum(usage.prompt_tokens for usage in usages)
        heard = sum(usage.prompt_tokens_details.audio_tokens for usage in usages)
        written = sum(usage.completion_tokens for usage in usages)
        usage = {
            "type": "tokens",
            "input_tokens": read,
            "input_token_details": {"audio_tokens": heard, "text_tokens": read - heard},
            "output_tokens": written,
            "total_tokens": read + written,
        }
        body: dict[str, Any] = {"text": self.text, "usage": usage}
        warnings = list(self.warnings)
        if self.cut:
            body["cut"] = [{"start": piece.start, "end": piece.end} for piece in self.cut]
            warnings.append(
                f"The transcript is cut in {self._cut_share()}, where the model did not stop by itself. "
                "`cut` has their times."
            )
        if warnings:
            body["warnings"] = warnings
        return body

    def as_response(self, response_format: str) -> Response:
        """Returns the response in the format `json` or `text`."""
        headers = {CUT_HEADER: self._cut_share()} if self.cut else {}
        if self.warnings:
            headers[DAMAGED_HEADER] = "true"
        if response_format == "text":
            return PlainTextResponse(self.text, headers=headers)
        return json_response(self.as_json(), headers=headers)

    def _cut_share(self) -> str:
        return f"{len(self.cut)} of {len(self.replies)} pieces"


async def transcribe(service: Service, source: bytes | str, fields: TranscriptionFields) -> Transcript:
    """Transcribes an upload, a path or a URL."""
    service.check_model(fields.model)
    options = Options(temperature=fields.temperature, seed=fields.seed)
    async with decoded(service, source, fields) as recording:
        return await _Lanes(service, recording, fields, options).run()


class _Lanes:
    """Runs pieces side by side. One lane queues like any request, and the others take only idle slots."""

    def __init__(
        self, service: Service, recording: Recording, fields: TranscriptionFields, options: Options
    ) -> None:
        self._service, self._recording, self._fields, self._options = service, recording, fields, options
        self._left = deque(recording.pieces)
        self._replies: dict[Piece, Reply] = {}

    async def run(self) -> Transcript:
        try:
            async with asyncio.TaskGroup() as lanes:
                for _ in range(min(self._service.info.slots, len(self._left)) - 1):
                    lanes.create_task(self._lane(queues=False))
                await self._lane(queues=True)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return Transcript(
            {piece: self._replies[piece] for piece in self._recording.pieces}, self._recording.warnings
        )

    async def _lane(self, queues: bool) -> None:
        while self._left:
            if queues or self._service.demand < self._service.info.slots:
                piece = self._left.popleft()
                self._replies[piece] = await self._reply(piece)
            else:
                await asyncio.sleep(POLL_SECONDS)

    async def _reply(self, piece: Piece) -> Reply:
        messages = self._fields.messages(self._recording.samples(piece))
        options = Options(**vars(self._options) | {"max_new_tokens": piece.max_tokens})
        while True:
            try:
                return await self._service.generate(messages, options)
            except HttpError as error:
                if error.status != 429 or not self._replies:  # a busy spell must not cost finished work
                    raise
            await asyncio.sleep(POLL_SECONDS)
