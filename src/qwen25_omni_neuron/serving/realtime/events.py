"""The events that a client sends, and the queue of those that it is sent."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from qwen25_omni_neuron.progress import log
from qwen25_omni_neuron.serving.chat.ignored import ignored_fields
from qwen25_omni_neuron.serving.http.errors import describe
from qwen25_omni_neuron.serving.http.websockets import event_text
from qwen25_omni_neuron.serving.realtime.settings import Fields, Name, ResponseSettings, Settings, Text
from qwen25_omni_neuron.validation import check_choice

MAX_PARTS = 16


class Outbox:
    """Adding an event never waits, so a change of state and its events are one step that nothing splits."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[str] = asyncio.Queue()

    def add(self, kind: str, /, **fields: Any) -> None:
        """Queues an event of this type."""
        self._queue.put_nowait(event_text(kind, **fields))

    def add_error(self, error: Exception, event_id: str | None = None) -> None:
        """Queues an `error` event. `event_id` is that of the client's event at fault."""
        described = describe(error, fatal=False)[1]["error"]
        log.warning("An event was refused", extra={"fields": {"error": described["code"]}})
        self.add("error", error=described | {"event_id": event_id})

    async def sent(self) -> None:
        """Waits until the queue is empty. Whoever makes many events calls it, so they cannot pile up."""
        await self._queue.join()

    async def messages(self) -> AsyncIterator[str]:
        """Yields each event's text, without end. It counts as sent once the next is asked for."""
        while True:
            yield await self._queue.get()
            self._queue.task_done()


class ClientEvent(Fields):
    """An event with no fields of its own."""

    IGNORED: ClassVar = {"type", "event_id"}


class UpdateSession(ClientEvent):
    """`session.update`."""

    session: Settings


class AppendAudio(ClientEvent):
    """`input_audio_buffer.append`."""

    audio: str


class NewPart(Fields):
    """A part of an item that the client creates."""

    type: Literal["text", "input_text", "input_audio", "input_image", "output_text", "output_audio"]
    text: Text = ""
    transcript: Text | None = None
    audio: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high"] = "auto"

    def ignored(self, place: str) -> list[str]:
        """The paths of the fields that this type of part does not use. The model never hears a past reply."""
        words = "transcript" if self.transcript else "text"
        used = {
            "input_image": ["image_url", "detail"],
            "input_audio": ["audio", "transcript" if self.audio else words],
        }
        return ignored_fields(dict(self), place, ["type", *used.get(self.type, [words])])


class NewItem(Fields):
    """An item that the client creates."""

    IGNORED: ClassVar = {"type", "object", "status"}

    id: Name | None = None


class NewMessage(NewItem):
    """An item of the type `message`."""

    role: Literal["system", "user", "assistant"]
    content: list[NewPart] = Field(max_length=MAX_PARTS)


class NewCall(NewItem):
    """An item of the type `function_call`, as when a client restores a history."""

    call_id: Name | None = None
    name: Name
    arguments: Text


class NewResult(NewItem):
    """An item of the type `function_call_output`."""

    call_id: Name
    output: Text


_ITEMS: dict[str, type[NewItem]] = {
    "message": NewMessage,
    "function_call": NewCall,
    "function_call_output": NewResult,
}


class CreateItem(ClientEvent):
    """`conversation.item.create`."""

    item: NewMessage | NewCall | NewResult
    previous_item_id: Name | None = None

    @field_validator("item", mode="plain")
    @classmethod
    def _by_its_type(cls, raw: Any) -> NewItem:
        # A tagged union would put its tag into the path that an error names.
        kind = (raw.get("type") if isinstance(raw, dict) else None) or "message"
        check_choice("type", kind, list(_ITEMS))
        return _ITEMS[kind].model_validate(raw)


class NameItem(ClientEvent):
    """`conversation.item.retrieve` and `conversation.item.delete`."""

    item_id: Name


class TruncateItem(NameItem):
    """`conversation.item.truncate`."""

    content_index: Literal[0] = 0
    audio_end_ms: int = Field(ge=0, le=10**9)


class CreateResponse(ClientEvent):
    """`response.create`."""

    response: ResponseSettings = ResponseSettings()


class CancelResponse(ClientEvent):
    """`response.cancel`."""

    response_id: Name | None = None
