"""One client's conversation: it takes their events in order, and hands each to the part that acts on it."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

from qwen25_omni_neuron.serving.chat.ignored import ignored_warnings, warnings_field
from qwen25_omni_neuron.serving.http.errors import HttpError, validated
from qwen25_omni_neuron.serving.http.json_parsing import parse_json
from qwen25_omni_neuron.serving.http.websockets import new_id
from qwen25_omni_neuron.serving.realtime import events
from qwen25_omni_neuron.serving.realtime.formats import from_base64
from qwen25_omni_neuron.serving.realtime.items import MessageItem, ResultItem
from qwen25_omni_neuron.serving.realtime.output_queue import OutputQueue
from qwen25_omni_neuron.serving.realtime.reading import read_item
from qwen25_omni_neuron.serving.realtime.replies import Replies
from qwen25_omni_neuron.serving.realtime.settings import SessionConfig
from qwen25_omni_neuron.serving.realtime.state import SessionState
from qwen25_omni_neuron.serving.realtime.turn_taking import TurnTaker
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.validation import check_choice

ROUNDING_MS = 100  # by which a client's count of what it played may pass the sound's end
_UNATTENDED = object()  # a handler returns this if its event must not reset the idle timer


class Session:
    """All the state of one connection."""

    def __init__(self, service: Service, output_queue: OutputQueue, only_transcribes: bool) -> None:
        settings = SessionConfig(
            type="transcription" if only_transcribes else "realtime",
            output_modalities=["audio" if service.info.voices else "text"],
        )
        self.state, self._output_queue = SessionState(service, output_queue, settings), output_queue
        self._names: dict[str, Any] = {"id": new_id("sess"), "model": service.model_name}
        if math.isfinite(longest := service.config.max_session_seconds):
            self._names["expires_at"] = int(time.time() + longest)
        self.replies = Replies(self.state)
        self.transcriber = self.replies.transcriber
        self.turns = TurnTaker(self.state, self.replies)
        self._handlers: dict[str, tuple[type[events.ClientEvent], Callable[[Any], Awaitable[Any]]]] = {
            "session.update": (events.UpdateSession, self._update),
            "input_audio_buffer.append": (events.AppendAudio, self._append),
            "input_audio_buffer.commit": (events.ClientEvent, self._commit),
            "input_audio_buffer.clear": (events.ClientEvent, self._clear),
            "conversation.item.create": (events.CreateItem, self._create_item),
            "conversation.item.retrieve": (events.RetrieveItem, self._retrieve_item),
            "conversation.item.truncate": (events.TruncateItem, self._truncate_item),
            "conversation.item.delete": (events.DeleteItem, self._delete_item),
            "response.create": (events.CreateResponse, self._create_response),
            "response.cancel": (events.CancelResponse, self._cancel_response),
        }
        self._announce("session.created")

    @property
    def is_busy(self) -> bool:
        """Whether a reply is being made or played, or a transcript is still to come."""
        return self.replies.is_busy or self.transcriber.is_busy

    async def handle(self, message: str) -> None:
        """Acts on one event. A bad one gets an `error` event, and changes nothing."""
        event_id, active_at = None, self.state.active_at
        try:
            raw = await _parsed(message)
            event_id = raw["event_id"][:512] if isinstance(raw.get("event_id"), str) else None
            check_choice("type", raw.get("type"), self._handlers, code="invalid_event")
            model, handler = self._handlers[raw["type"]]
            event = validated(model, raw)
            if handler != self._append:
                self.state.active_at = math.inf  # not idle while the event is handled
            async with self.state.lock:
                if event.changes_the_reply:
                    self.turns.discard_early_start()
                if await handler(event) is _UNATTENDED:
                    self.state.active_at = active_at
        except Exception as error:
            self._output_queue.add_error(error, event_id)
        if self.state.active_at == math.inf:
            self.state.note_activity()

    async def close(self, error: Exception | None = None) -> None:
        """Stops all its work. With an `error`, the client is told of each part that is cut short."""
        tasks = [*self.turns.discard_early_start(), *self.turns.prefiller.stop()]
        tasks += [*self.replies.stop(error), *self.transcriber.stop(error)]
        if error:
            self.turns.abandon(error)
        await asyncio.gather(*tasks, return_exceptions=True)

    def _announce(self, kind: str, **fields: Any) -> None:
        self._output_queue.add(kind, session=self._names | self.state.settings.as_json(), **fields)

    async def _update(self, event: events.UpdateSession) -> None:
        state, service = self.state, self.state.service
        settings = state.settings.updated(event.session)
        # A client may choose a tool in one update, and list the tools in the next.
        checked = settings if settings.tools else settings.model_copy(update={"tool_choice": "auto"})
        checked.options(service)
        if "voice" in event.session.audio.output.model_fields_set and service.info.voices:
            checked.model_copy(update={"output_modalities": ["audio"]}).options(service)
        await state.fit(self._system_items(), settings)
        state.settings = settings
        self.turns.take_settings()
        warnings = ignored_warnings(event.session.ignored(service, has_replies=settings.type == "realtime"))
        detection = event.session.audio.input.turn_detection
        if detection and detection.type == "semantic_vad" and not service.smart_turn:
            warnings.append("This server has no Smart Turn model, so semantic_vad goes by silence alone.")
        self._announce("session.updated", **warnings_field(warnings))

    # The user's turn

    async def _append(self, event: events.AppendAudio) -> None:
        await self.turns.append(from_base64(event.audio, "audio"))

    async def _commit(self, _: events.ClientEvent) -> None:
        await self.turns.commit()

    async def _clear(self, _: events.ClientEvent) -> None:
        self.turns.clear()
        self._output_queue.add("input_audio_buffer.cleared")

    # Items

    async def _create_item(self, event: events.CreateItem) -> object:
        state, conversation = self.state, self.state.conversation
        if event.item.id in (self.turns.item_id, *(each.id for each in conversation.items)):
            message = "The conversation already has an item with this id. Choose another."
            raise HttpError(400, "item_create_duplicate_item_id", message, "item.id")
        item = await read_item(state.service, event.item, state.settings.audio.input.wire_format)
        if event.may_be_a_frame:
            if not (picture := self.turns.add_picture(item)):
                return _UNATTENDED
            item = picture
            self.turns.discard_early_start()

        def with_item() -> list[MessageItem]:  # a response can add items meanwhile
            index = self._place_after(event.previous_item_id)
            return [*conversation.items[:index], item, *conversation.items[index:]]

        if isinstance(item, ResultItem):
            conversation.check_call(item, conversation.items[: with_item().index(item)])
            await self._shorten_results(item, with_item())
        else:
            # One that is too long by itself must not push out the others.
            await state.fit([*self._system_items(), item])
        fit = await state.fit(with_item())
        conversation.insert(item, self._place_after(event.previous_item_id))
        conversation.drop(fit.dropped)
        self.transcriber.add(item)
        return None

    def _place_after(self, item_id: str | None) -> int:
        conversation = self.state.conversation
        if item_id is None:
            return len(conversation.items)
        if item_id == "root" or conversation.was_dropped(item_id):
            return 0
        return 1 + conversation.items.index(conversation.find(item_id, "create", "previous_item_id"))

    def _system_items(self) -> list[MessageItem]:
        return [item for item in self.state.conversation.items if item.role == "system"]

    async def _shorten_results(self, new: ResultItem, items: list[MessageItem]) -> None:
        results, most = await asyncio.to_thread(self.state.window(items).shortening, new)
        for result in results:
            result.text = result.text[:most]
        new.warnings += [
            f"The result of {each.call_id} does not fit the context, so the model is told that it has only "
            f"the first {len(each.text):,} of {each.length:,} characters. Have the function return less."
            for each in dict.fromkeys([*results, new])
            if len(each.text) < each.length
        ]

    async def _retrieve_item(self, event: events.RetrieveItem) -> None:
        item = self.state.conversation.find(event.item_id, "retrieve")
        self._output_queue.add("conversation.item.retrieved", item=item.as_json(with_sound=True))

    async def _truncate_item(self, event: events.TruncateItem) -> None:
        if not self.state.conversation.was_dropped(event.item_id):
            item = self.state.conversation.find(event.item_id, "truncate")
            if [part.type for part in item.parts] != ["output_audio"]:
                message = "Only a spoken reply can be truncated. Delete this item instead."
                raise HttpError(400, "unsupported_content_type", message, "item_id")
            if event.audio_end_ms > (part := item.parts[0]).sound_ms + ROUNDING_MS:
                message = f"The item has only {part.sound_ms} ms of audio. Lower audio_end_ms."
                raise HttpError(400, "invalid_value", message, "audio_end_ms")
            self.replies.stop_writing(item)
            part.cut(event.audio_end_ms)
        self._output_queue.add("conversation.item.truncated", **event.model_dump())

    async def _delete_item(self, event: events.DeleteItem) -> None:
        conversation = self.state.conversation
        if not conversation.was_dropped(event.item_id):
            self.replies.stop_writing(conversation.find(event.item_id, "delete"))
        conversation.delete(event.item_id)

    # Replies

    async def _create_response(self, event: events.CreateResponse) -> None:
        await self.replies.create(event.response)

    async def _cancel_response(self, event: events.CancelResponse) -> None:
        self.replies.cancel(event.response_id)


async def _parsed(message: str) -> dict[str, Any]:
    try:
        raw = await parse_json(message)
    except (ValueError, RecursionError):
        raw = None
    if not isinstance(raw, dict):
        raise HttpError(400, "invalid_json", "An event must be one JSON object with a `type`.")
    return raw
