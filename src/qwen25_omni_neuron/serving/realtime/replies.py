"""Decides which of a session's responses run, and when."""

import asyncio
import time
from typing import NamedTuple

from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.realtime.items import CallItem, FrameItem, MessageItem, ResultItem
from qwen25_omni_neuron.serving.realtime.new_items import InputItem, ItemReference
from qwen25_omni_neuron.serving.realtime.reading import read_item
from qwen25_omni_neuron.serving.realtime.response import Response
from qwen25_omni_neuron.serving.realtime.settings import ResponseSettings
from qwen25_omni_neuron.serving.realtime.state import SessionState
from qwen25_omni_neuron.serving.realtime.transcripts import Transcriber
from qwen25_omni_neuron.serving.realtime.window import Fit

MAX_OUT_OF_BAND = 4  # at once
GRACE_SECONDS = 0.2  # a client that commits a turn itself asks for the reply within this time


class _Next(NamedTuple):
    """A response that waits for the active one to end."""

    response: Response
    is_asked_for: bool  # by the client, which then waits for its events
    task: asyncio.Task[None]


class Replies:
    """Schedules responses: one active in the conversation, one waiting, and a few out of band.

    It also owns the transcriber, since replies and transcripts wait for each other.
    """

    def __init__(self, state: SessionState) -> None:
        self._state, self.transcriber = state, Transcriber(state, self._until_reply_begins)
        self.latest: Response | None = None  # the newest released response that is not out of band
        self._next: _Next | None = None
        self._out_of_band: list[Response] = []

    @property
    def is_replying(self) -> bool:
        """Whether an in-conversation response is active or waiting."""
        return bool(self._active or self._next)

    @property
    def is_busy(self) -> bool:
        """Whether any response is being made or played."""
        now = time.monotonic()
        return bool(self._next) or any(each.is_active or each.plays_until > now for each in self._released)

    @property
    def awaits_result(self) -> bool:
        """Whether a call of the latest response has no result yet."""
        items, output = self._state.conversation.items, self.latest.output if self.latest else []
        # Every append asks, so the history is searched only if there is a call.
        return any(
            call in items
            and not any(isinstance(each, ResultItem) and each.call_id == call.call_id for each in items)
            for call in output
            if isinstance(call, CallItem) and call.status == "completed"
        )

    @property
    def awaits_request(self) -> bool:
        """Whether the history ends in a turn or a result, to which the client may yet ask for a reply."""
        items = self._state.conversation.items
        return self._state.settings.type == "realtime" and bool(items) and items[-1].role in ("user", "tool")

    @property
    def _active(self) -> Response | None:
        return self.latest if self.latest and self.latest.is_active else None

    @property
    def _released(self) -> list[Response]:
        return [*filter(None, [self.latest]), *self._out_of_band]

    async def create(self, changes: ResponseSettings) -> None:
        """Starts the response that the client asks for."""
        self._check_room(changes)
        response = Response(self._state, changes)
        if changes.input is not None:
            response.input = await self._read_input(changes.input, response.warnings)
        if self._active and not changes.is_out_of_band:
            return self._postpone(response, is_asked_for=True)
        await self._start(response)

    def prepare(self, fit: Fit) -> Response:
        """Starts a reply to this history. The client gets no event for it until `release`."""
        (response := Response(self._state)).start(fit, self.transcriber.until_caught_up)
        return response

    def answer(self, fit: Fit) -> None:
        """Replies to the turn that ends this history, or does so once the active response has ended."""
        if not self.is_replying:
            self.release(self.prepare(fit))
        elif not self._next:
            self._postpone(Response(self._state), is_asked_for=False)

    def release(self, response: Response) -> None:
        """Tells the client of a response."""
        if response.is_out_of_band:
            self._out_of_band = [*(each for each in self._out_of_band if each.is_active), response]
        else:
            self.latest = response
        response.release()

    def cancel(self, response_id: str | None) -> None:
        """Stops the response with this id, or else the conversation's."""
        if response_id is None and self._next and self._next.is_asked_for:
            return self.interrupt("client_cancelled")
        for response in self._released:
            is_meant = response.id == response_id if response_id else response is self.latest
            if response.is_active and is_meant:
                return response.cancel()
        raise HttpError(400, "response_cancel_not_active", "Cancellation failed: no such response is active.")

    def interrupt(self, reason: str) -> None:
        """Stops the conversation's active response, and the one that waits."""
        if self.latest:
            self.latest.cancel(reason)
        if waiting := self._take_next():
            self.release(waiting)
            waiting.cancel(reason)

    def stop_writing(self, item: MessageItem) -> None:
        """Stops the response that makes or plays this item."""
        if self.latest and item in self.latest.output:
            self.latest.cancel()

    async def _until_reply_begins(self) -> None:
        """Waits for the first sound, or the first text, of the reply to a turn that was just committed."""
        if not self._active and self._state.settings.type == "realtime":
            await asyncio.sleep(GRACE_SECONDS)
            async with self._state.lock:  # the client's request may be being handled
                pass
        if self._active:
            await self._active.has_begun.wait()

    def stop(self, error: Exception | None) -> list[asyncio.Future[None]]:
        """Cancels its tasks, and returns them. With an `error`, each active response fails."""
        tasks: list[asyncio.Future[None]] = [self._next.task] if self._next else []
        for response in self._released:
            tasks.append(response.task)
            if error and response.is_active:
                response.fail(error)
        for task in tasks:
            task.cancel()
        return tasks

    def _check_room(self, changes: ResponseSettings) -> None:
        if self._state.settings.type == "transcription":
            message = 'A transcription session makes no responses. Set its type to "realtime" first.'
            raise HttpError(400, "invalid_event", message)
        if changes.is_out_of_band:
            if sum(each.is_active for each in self._out_of_band) >= MAX_OUT_OF_BAND:
                message = f"{MAX_OUT_OF_BAND} out-of-band responses are in progress. Wait for one to end."
                raise HttpError(400, "limit_exceeded", message)
        # A function's result can arrive while the model still speaks, so the reply to it is queued.
        elif (self._next and self._next.is_asked_for) or (self._active and not self._active.needs_sequel):
            message = "A response is already in progress. Wait for response.done, or cancel it."
            raise HttpError(400, "conversation_already_has_active_response", message)

    async def _read_input(self, given: list[InputItem], warnings: list[str]) -> list[MessageItem]:
        state, items = self._state, list[MessageItem]()
        for index, new in enumerate(given):
            place = f"response.input[{index}]"
            if isinstance(new, ItemReference):
                items.append(found := state.conversation.find(new.id, "reference", f"{place}.id"))
                if isinstance(found, FrameItem) and not found.is_shown:
                    message = (
                        "This item is a frame of a turn's video. Name that turn's item, once it is committed."
                    )
                    raise HttpError(400, "item_reference_invalid_item_id", message, f"{place}.id")
                continue
            item = await read_item(state.service, new, state.settings.audio.input.wire_format, place)
            if isinstance(item, ResultItem):
                state.conversation.check_call(item, [*state.conversation.items, *items], place)
            items.append(item)
            warnings += item.warnings
            if any(part.media for part in item.parts):  # or it could fill the memory before it is refused
                await state.fit(items, state.settings.untruncated)
        return items

    async def _start(self, response: Response) -> None:
        state = self._state
        if response.input is not None:
            fit = await state.fit(response.input, response.settings.untruncated)
        else:
            fit = await state.fit(state.conversation.items, response.settings)
        response.start(fit, self.transcriber.until_caught_up)
        if not response.is_out_of_band:
            self._take_next()  # this one answers that turn too
            state.conversation.drop(fit.dropped)
        elif fit.dropped:
            response.warnings.append(
                f"The oldest {len(fit.dropped):,} item(s) did not fit, and were not read."
            )
        self.release(response)

    def _postpone(self, response: Response, is_asked_for: bool) -> None:
        self._take_next()
        self._next = _Next(response, is_asked_for, asyncio.create_task(self._start_next(response)))

    def _take_next(self) -> Response | None:
        """Removes the waiting response from the queue, and returns it if the client had asked for it."""
        if not (waiting := self._next):
            return None
        self._next = None
        if waiting.task is not asyncio.current_task():
            waiting.task.cancel()
        return waiting.response if waiting.is_asked_for else None

    async def _start_next(self, response: Response) -> None:
        if self._active:
            await asyncio.wait([self._active.task])
        async with self._state.lock:
            try:
                response.take_settings()  # the client may have changed them meanwhile
                await self._start(response)
            except Exception as error:  # an `error` event would end some clients' calls
                self._next = None
                self.release(response)
                response.fail(error)
