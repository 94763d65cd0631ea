"""Realtime sessions of one turn, in which the user writes and then speaks."""

import base64
import json
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import httpx
from answers import REQUEST_ID, Answer, FaultError, check_id, of_stream
from routes import LONG, Json, noise, question
from websockets.asyncio.client import ClientConnection, connect

from qwen25_omni_neuron import Omni

RATE, APPEND_SAMPLES, APPENDS = 24000, 2400, 4
TEXT_EVENTS = ("response.output_text.delta", "response.output_audio_transcript.delta")
MALFORMED = [
    '{"type": ',
    b"\xff\xfe",
    '{"type": "session.upgrade"}',
    '{"type": "input_audio_buffer.append", "audio": "not base64"}',
    '{"type": "input_audio_buffer.commit"}',
    '{"type": "conversation.item.delete", "item_id": "nothing"}',
    '{"type": "response.create", "response": {"audio": {"output": {"voice": "Nobody"}}}}',
]


@dataclass
class Session:
    number: int
    tokens: int
    speaks: bool

    @property
    def _options(self) -> Json:
        speech = {"max_speech_tokens": self.tokens, "speech_quality": "live"} if self.speaks else {}
        return {"temperature": 1.0, "seed": self.number, **speech}

    def from_engine(self, omni: Omni) -> Answer:
        sound = {"type": "audio", "audio": noise(self.number, APPENDS * APPEND_SAMPLES), "sample_rate": RATE}
        messages = [{"role": "user", "content": content} for content in (question(self.number), [sound])]
        voice = "Chelsie" if self.speaks else None
        return of_stream(omni.stream(messages, max_new_tokens=self.tokens, voice=voice, **self._options))

    async def ask(self, client: httpx.AsyncClient, name: str) -> Answer:
        async with _opened(client, name) as socket:
            await self._take_turn(socket, self.tokens)
            events = await _until(socket, "response.done")
        text = "".join(event["delta"] for event in events if event["type"] in TEXT_EVENTS)
        sounds = [event["delta"] for event in events if event["type"] == "response.output_audio.delta"]
        return Answer(text, b"".join(map(base64.b64decode, sounds)))

    async def abandon(self, client: httpx.AsyncClient, name: str) -> None:
        """Cuts the connection, with no closing handshake, once a long reply has begun."""
        async with _opened(client, name) as socket:
            try:
                await self._take_turn(socket, LONG)
                await _until(socket, *TEXT_EVENTS)
            finally:
                socket.transport.abort()

    async def spoil(self, client: httpx.AsyncClient, name: str, chance: random.Random) -> None:
        """A bad event must be refused, and the session must go on."""
        async with _opened(client, name) as socket:
            await socket.send(chance.choice(MALFORMED))
            await _send(socket, "input_audio_buffer.clear")
            if json.loads(await socket.recv()).get("error", {}).get("type") != "invalid_request_error":
                raise FaultError("a bad event was not refused")
            await _until(socket, "input_audio_buffer.cleared")

    async def _take_turn(self, socket: ClientConnection, tokens: int) -> None:
        settings = {"output_modalities": ["audio" if self.speaks else "text"], "max_output_tokens": tokens}
        settings["audio"] = {"input": {"turn_detection": None}}
        await _send(socket, "session.update", session=settings | self._options)
        content = [{"type": "input_text", "text": question(self.number)}]
        await _send(socket, "conversation.item.create", item={"role": "user", "content": content})
        for samples in noise(self.number, APPENDS * APPEND_SAMPLES).reshape(APPENDS, -1):
            await _send(socket, "input_audio_buffer.append", audio=base64.b64encode(samples).decode())
        await _send(socket, "input_audio_buffer.commit")
        await _send(socket, "response.create")


@asynccontextmanager
async def _opened(client: httpx.AsyncClient, name: str) -> AsyncIterator[ClientConnection]:
    url = str(client.base_url.copy_with(scheme="ws", path="/v1/realtime"))
    headers = {"Authorization": client.headers["Authorization"], REQUEST_ID: name}
    async with connect(url, additional_headers=headers, proxy=None, open_timeout=None) as socket:
        check_id(socket.response.headers, name)
        await _until(socket, "session.created")
        yield socket


async def _send(socket: ClientConnection, kind: str, **fields: Any) -> None:
    await socket.send(json.dumps({"type": kind, **fields}))


async def _until(socket: ClientConnection, *kinds: str) -> list[Json]:
    events: list[Json] = []
    while not events or events[-1]["type"] not in kinds:
        events.append(event := json.loads(await socket.recv()))
        details = event.get("response", {}).get("status_details") or {}
        if error := event.get("error") or details.get("error"):
            raise FaultError(error["code"])
    return events
