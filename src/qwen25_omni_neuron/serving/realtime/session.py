"""One client's conversation: it takes their events in order, and decides when to reply."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from qwen25_omni_neuron.errors import OmniError
from qwen25_omni_neuron.serving.chat.ignored import ignored_warnings, warnings_field
from qwen25_omni_neuron.serving.http.errors import HttpError, validated
from qwen25_omni_neuron.serving.http.json_parsing import parse_json
from qwen25_omni_neuron.serving.http.websockets import new_id
from qwen25_omni_neuron.serving.realtime import events
from qwen25_omni_neuron.serving.realtime.conversation import Conversation, Fit
from qwen25_omni_neuron.serving.realtime.events import Outbox
from qwen25_omni_neuron.serving.realtime.formats import from_base64
from qwen25_omni_neuron.serving.realtime.items import Item, longest_clip_ms, read_item, read_sound
from qwen25_omni_neuron.serving.realtime.listening import InputBuffer, Turn
from qwen25_omni_neuron.serving.realtime.response import Response
from qwen25_omni_neuron.serving.realtime.settings import ResponseSettings, Settings, TurnDetection
from qwen25_omni_neuron.serving.realtime.transcripts import Transcriber
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.validation import check_choice

LEAST_COMMIT_MS = 100  # as OpenAI's clients expect
ROUNDING_MS = 100  # by which a client's count of what it played may pass the sound's end
_NO_CHANGES = ResponseSettings()


class _EarlyStart(NamedTuple):
    """A turn that may be over, and the reply to it, of which the client knows nothing yet."""

    turn: Item
    response: Response


class Session:
    """All the state of one connection."""

    def __init__(self, service: Service, outbox: Outbox) -> None:
        self._id, self._service, self._outbox = new_id("sess"), service, outbox
        self._settings = Settings() if service.info.voices else Settings(output_modalities=["text"])
        self._conversation = Conversation(service, outbox)
        self._transcriber = Transcriber(service, outbox, self._conversation, lambda: self._is_replying)
        self._buffer = InputBuffer(self._settings.audio.input.wire_format, longest_clip_ms(service))
        self._turn_id = new_id("item")  # of the item that the buffer will become
        self._response: Response | None = None
        self._early: _EarlyStart | None = None
        self._postponed: asyncio.Future[None] | None = None
        self._one_at_a_time = asyncio.Lock()
        self._handlers: dict[str, tuple[type[events.ClientEvent], Callable[[Any], Awaitable[None]]]] = {
            "session.update": (events.UpdateSession, self._update),
            "input_audio_buffer.append": (events.AppendAudio, self._append),
            "input_audio_buffer.commit": (events.ClientEvent, self._commit),
            "input_audio_buffer.clear": (events.ClientEvent, self._clear),
            "conversation.item.create": (events.CreateItem, self._create_item),
            "conversation.item.retrieve": (events.NameItem, self._retrieve_item),
            "conversation.item.truncate": (events.TruncateItem, self._truncate_item),
            "conversation.item.delete": (events.NameItem, self._delete_item),
            "response.create": (events.CreateResponse, self._create_response),
            "response.cancel": (events.CancelResponse, self._cancel_response),
        }
        self._announce("session.created")

    @property
    def is_busy(self) -> bool:
        """Whether a reply or a transcript is being made."""
        return any(not task.done() for task in self._tasks())

    async def handle(self, message: str) -> None:
        """Acts on one event. A bad one gets an `error` event, and changes nothing."""
        event_id = None
        try:
            raw = await _parsed(message)
            event_id = raw["event_id"][:512] if isinstance(raw.get("event_id"), str) else None
            check_choice("type", raw.get("type"), self._handlers, code="invalid_event")
            model, handler = self._handlers[raw["type"]]
            event = validated(model, raw)
            async with self._one_at_a_time:
                if handler not in (self._append, self._retrieve_item, self._cancel_response):
                    self._discard_early_start()  # its reply might no longer be the right one
                await handler(event)
        except Exception as error:
            self._outbox.add_error(error, event_id)

    async def close(self) -> None:
        """Stops all its work."""
        for task in (tasks := self._tasks()):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _tasks(self) -> list["asyncio.Future[None]"]:
        responses = filter(None, (self._response, self._early and self._early.response))
        return list(
            filter(None, (*(each.task for each in responses), self._postponed, self._transcriber.task))
        )

    @property
    def _active(self) -> Response | None:
        return self._response if self._response and self._response.is_active else None

    @property
    def _is_replying(self) -> bool:
        return bool(self._active or self._early)

    def _announce(self, kind: str, **fields: Any) -> None:
        names = {"object": "realtime.session", "id": self._id, "model": self._service.model_name}
        self._outbox.add(kind, session=names | self._settings.as_json(), **fields)

    async def _update(self, event: events.UpdateSession) -> None:
        settings = self._settings.updated(event.session)
        # A client may choose a tool in one update, and list the tools in the next.
        checked = settings if settings.tools else settings.model_copy(update={"tool_choice": "auto"})
        checked.options(self._service)
        if "voice" in event.session.audio.output.model_fields_set and self._service.info.voices:
            checked.model_copy(update={"output_modalities": ["audio"]}).options(self._service)
        await self._conversation.fit([], settings)
        old, new, self._settings = self._settings.audio.input, settings.audio.input, settings
        if old.wire_format != new.wire_format:
            self._empty_buffer()
        warnings = ignored_warnings(event.session.ignored(self._service.model_names))
        self._announce("session.updated", **warnings_field(warnings))

    # The user's turn

    async def _append(self, event: events.AppendAudio) -> None:
        data, detection = from_base64(event.audio, "audio"), self._settings.audio.input.turn_detection
        if detection is None:
            return self._buffer.append(data)
        async for change in self._buffer.detect(data, detection):
            if change is Turn.STARTED:
                self._turn_started(detection)
            elif change is Turn.PAUSED and detection.create_response and not self._active:
                with suppress(OmniError):  # it comes again, and is reported, if the turn is confirmed
                    await self._start_early()
            elif change is Turn.RESUMED:
                self._discard_early_start()
            elif change is Turn.ENDED:
                try:
                    await self._turn_ended(detection)
                except OmniError as error:  # the rest of the sound must still be heard
                    self._outbox.add_error(error)

    def _turn_started(self, detection: TurnDetection) -> None:
        start = self._buffer.start_ms
        self._outbox.add("input_audio_buffer.speech_started", audio_start_ms=start, item_id=self._turn_id)
        if detection.interrupt_response and self._active:
            self._active.cancel("turn_detected")

    async def _start_early(self) -> None:
        turn, fit = await self._read_turn(self._buffer.clip())
        self._early = _EarlyStart(turn, self._start(fit, self._settings))

    def _discard_early_start(self) -> None:
        if self._early:
            self._early.response.cancel()
            self._early = None

    async def _turn_ended(self, detection: TurnDetection) -> None:
        end = self._buffer.pause_ms
        self._outbox.add("input_audio_buffer.speech_stopped", audio_end_ms=end, item_id=self._turn_id)
        clip, early = self._buffer.take(), self._early
        if early and not early.response.failed:
            self._early = None
            self._add_turn(early.turn, early.response.fit)
            return self._release(early.response)
        self._discard_early_start()
        turn, fit = await self._read_turn(clip)
        self._add_turn(turn, fit)
        if detection.create_response and not self._active:
            self._release(self._start(fit, self._settings))
        elif detection.create_response and (self._postponed is None or self._postponed.done()):
            self._postponed = asyncio.ensure_future(self._reply_when_free())

    async def _commit(self, _: events.ClientEvent) -> None:
        buffer = self._buffer
        if buffer.end_ms - buffer.start_ms < LEAST_COMMIT_MS:
            message = f"The audio buffer has less than {LEAST_COMMIT_MS} ms. Append more before you commit."
            raise HttpError(400, "input_audio_buffer_commit_empty", message)
        turn, fit = await self._read_turn(buffer.clip())
        buffer.take()
        self._add_turn(turn, fit)

    async def _clear(self, _: events.ClientEvent) -> None:
        self._empty_buffer()
        self._outbox.add("input_audio_buffer.cleared")

    def _empty_buffer(self) -> None:
        form, self._turn_id = self._settings.audio.input.wire_format, new_id("item")
        self._buffer = InputBuffer(form, longest_clip_ms(self._service), self._buffer.end_ms)

    async def _read_turn(self, clip: bytes) -> tuple[Item, Fit]:
        turn = Item("user", [await read_sound(self._service, clip, self._buffer.format)], self._turn_id)
        return turn, await self._conversation.fit([*self._conversation.items, turn], self._settings)

    def _add_turn(self, turn: Item, fit: Fit) -> None:
        self._drop(fit.dropped)
        previous, self._turn_id = self._conversation.id_before(len(self._conversation.items)), new_id("item")
        self._outbox.add("input_audio_buffer.committed", item_id=turn.id, previous_item_id=previous)
        self._conversation.insert(turn)
        self._transcriber.add(turn, self._settings.audio.input.transcription)

    # Items

    async def _create_item(self, event: events.CreateItem) -> None:
        conversation, previous = self._conversation, event.previous_item_id
        if event.item.id in (self._turn_id, *(each.id for each in conversation.items)):
            message = "The conversation already has an item with this id. Choose another."
            raise HttpError(400, "item_create_duplicate_item_id", message, "item.id")
        index = 0 if previous else len(conversation.items)
        if previous and previous != "root":
            index = 1 + conversation.items.index(conversation.find(previous, "create", "previous_item_id"))
        if isinstance(event.item, events.NewResult):
            conversation.check_call(event.item.call_id, index)
        item = await read_item(self._service, event.item, self._buffer.format)
        await conversation.fit([item], self._settings)  # or one that is too long would push out the others
        items = [*conversation.items[:index], item, *conversation.items[index:]]
        fit = await conversation.fit(items, self._settings)
        conversation.insert(item, index)
        self._drop(fit.dropped)
        self._transcriber.add(item, self._settings.audio.input.transcription)

    async def _retrieve_item(self, event: events.NameItem) -> None:
        item = self._conversation.find(event.item_id, "retrieve")
        self._outbox.add("conversation.item.retrieved", item=item.as_json(with_sound=True))

    async def _truncate_item(self, event: events.TruncateItem) -> None:
        item = self._conversation.find(event.item_id, "truncate")
        if [part.type for part in item.parts] != ["output_audio"]:
            message = "Only a spoken reply can be truncated. Delete this item instead."
            raise HttpError(400, "unsupported_content_type", message, "item_id")
        if event.audio_end_ms > (part := item.parts[0]).sound_ms + ROUNDING_MS:
            message = f"The item has only {part.sound_ms} ms of audio. Lower audio_end_ms."
            raise HttpError(400, "invalid_value", message, "audio_end_ms")
        self._stop_writing([item])
        part.cut(event.audio_end_ms)
        self._outbox.add("conversation.item.truncated", **event.model_dump())

    async def _delete_item(self, event: events.NameItem) -> None:
        self._drop([self._conversation.find(event.item_id, "delete")])

    def _drop(self, items: list[Item]) -> None:
        self._stop_writing(items)
        self._conversation.remove(items)

    def _stop_writing(self, items: list[Item]) -> None:
        if self._active and any(item in items for item in self._active.output):
            self._active.cancel()

    # Replies

    async def _create_response(self, event: events.CreateResponse) -> None:
        if self._active:
            message = "A response is already in progress. Wait for response.done, or cancel it."
            raise HttpError(400, "conversation_already_has_active_response", message)
        await self._reply(event.response)

    async def _cancel_response(self, event: events.CancelResponse) -> None:
        if not self._active or event.response_id not in (None, self._active.id):
            raise HttpError(
                400, "response_cancel_not_active", "Cancellation failed: no such response is active."
            )
        self._active.cancel()

    async def _reply(self, changes: ResponseSettings = _NO_CHANGES) -> None:
        settings = self._settings.for_response(changes)
        fit = await self._conversation.fit(self._conversation.items, settings)
        response = self._start(fit, settings, changes)
        self._drop(fit.dropped)
        self._release(response)

    async def _reply_when_free(self) -> None:
        """For a turn that ended during a reply that it may not interrupt."""
        while self._active:
            await asyncio.wait([self._active.task])
        try:
            async with self._one_at_a_time:
                if not self._is_replying:
                    await self._reply()
        except Exception as error:
            self._outbox.add_error(error)

    def _start(self, fit: Fit, settings: Settings, changes: ResponseSettings = _NO_CHANGES) -> Response:
        self._transcriber.make_way()
        return Response(self._service, self._outbox, self._conversation, fit, settings, changes)

    def _release(self, response: Response) -> None:
        self._response = response
        response.release()


async def _parsed(message: str) -> dict[str, Any]:
    try:
        raw = await parse_json(message)
    except (ValueError, RecursionError):
        raw = None
    if not isinstance(raw, dict):
        raise HttpError(400, "invalid_json", "An event must be one JSON object with a `type`.")
    return raw
