"""Carries a client's WebSocket messages to the one replica that has its session.

A Serve handle streams only replies, and may route each call to another replica, so we call the actor itself.
"""

import asyncio
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from starlette.types import Message

from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.websockets import MAX_MESSAGE_BYTES

# Ray's proxy reads as fast as a client sends, so nothing else slows a client that outruns its session.
MAX_UNREAD_BYTES = 4 * MAX_MESSAGE_BYTES


class Inbox:
    """In a replica, the messages that a session has yet to read."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._messages: asyncio.Queue[Message] = asyncio.Queue()
        self._unread = 0

    def put(self, messages: list[Message]) -> None:
        """Adds messages, from any thread."""
        self._loop.call_soon_threadsafe(self._put, messages)

    def _put(self, messages: list[Message]) -> None:
        for message in messages:
            if self._unread <= MAX_UNREAD_BYTES:
                self._unread += _size(message)
                self._messages.put_nowait(message)

    async def get(self) -> Message:
        """The session's ASGI `receive`."""
        message = await self._messages.get()
        if self._unread > MAX_UNREAD_BYTES:
            raise HttpError(
                429,
                "sending_too_fast",
                f"Over {MAX_UNREAD_BYTES >> 20} MiB of events were waiting. Send them more slowly.",
            )
        self._unread -= _size(message)
        return message


@dataclass(frozen=True)
class InboxAddress:
    """Reaches an inbox from any process of the cluster."""

    actor: Any
    key: str

    async def put(self, messages: list[Message]) -> None:
        """Returns once the messages are there, so that calls made in turn keep their order."""
        await self.actor.__ray_call__.remote(_deliver, self.key, messages)


_open: dict[str, Inbox] = {}


@contextmanager
def reachable(inbox: Inbox) -> Iterator[InboxAddress]:
    """Gives an inbox in this actor an address. What arrives after the block is dropped."""
    key = uuid.uuid4().hex
    _open[key] = inbox
    try:
        yield InboxAddress(ray.get_runtime_context().current_actor, key)
    finally:
        del _open[key]


def _deliver(_actor: object, key: str, messages: list[Message]) -> None:
    if inbox := _open.get(key):
        inbox.put(messages)


def _size(message: Message) -> int:
    return len(message.get("text") or message.get("bytes") or "")
