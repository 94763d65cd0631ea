"""One reply. It can start speculatively, and the client gets its events only after `release`."""

import asyncio
import base64
import json
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import AudioChunk, Event, Reply, TextDelta, ToolCallDelta, Usage
from qwen25_omni_neuron.serving.chat.ignored import ignored_warnings, warnings_field
from qwen25_omni_neuron.serving.http.errors import describe
from qwen25_omni_neuron.serving.http.recorder import report
from qwen25_omni_neuron.serving.http.records import CLIENT_LEFT, current, part_of_session
from qwen25_omni_neuron.serving.http.websockets import new_id
from qwen25_omni_neuron.serving.realtime.formats import SpeechEncoder
from qwen25_omni_neuron.serving.realtime.items import CallItem, MessageItem, Part, ResultItem
from qwen25_omni_neuron.serving.realtime.messages import Messages
from qwen25_omni_neuron.serving.realtime.settings import ResponseSettings
from qwen25_omni_neuron.serving.realtime.state import SessionState
from qwen25_omni_neuron.serving.realtime.window import Fit

_NO_CHANGES = ResponseSettings()


class Response:
    """Runs a reply, and turns it into events."""

    def __init__(self, state: SessionState, changes: ResponseSettings = _NO_CHANGES) -> None:
        """`changes` is what the client set for this response alone. Refuses any that cannot be served."""
        self.id, self.is_out_of_band = new_id("resp"), changes.is_out_of_band
        self.input: list[MessageItem] | None = None  # what it answers in place of the conversation
        self.output: list[MessageItem] = []  # the items that the client knows of
        self.warnings = ignored_warnings(changes.ignored())
        self.is_active = False  # the client has been told of its start, and not yet of its end
        self.has_failed = False
        self.has_begun = asyncio.Event()  # its first sound or written word has gone, or it has ended
        self.plays_until = -math.inf  # on the clock, if the client plays its sound as it comes
        self.task: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # `start` replaces it
        self._state, self._output_queue, self._conversation = state, state.output_queue, state.conversation
        self._changes = changes.model_copy(update={"input": None})
        self._message = MessageItem("assistant", [], status="in_progress")
        self._calls: dict[int, CallItem] = {}
        self._earlier: set[str] = set()  # the ids of the items that its next output item must follow
        self._bytes_sent, self._released = 0, asyncio.Event()
        self._record = part_of_session("response", self.id)
        self.take_settings()

    @property
    def needs_sequel(self) -> bool:
        """Whether another response must follow: this one made a call, or a result arrived after it began."""
        has_called = any(call.status == "completed" for call in self._calls.values())
        results = (item for item in self._conversation.items if isinstance(item, ResultItem))
        return has_called or any(result.id not in self._earlier for result in results)

    def take_settings(self) -> None:
        """Snapshots the session's current settings, which then hold for the whole response."""
        settings = self._state.settings.for_response(self._changes)
        self._options, self.settings = settings.options(self._state.service), settings
        speed = settings.audio.output.speed
        self._part = Part("output_audio" if settings.speaks else "output_text", "", speed=speed)
        self._text_event = "response.output_audio_transcript" if settings.speaks else "response.output_text"
        self._text_field = "transcript" if settings.speaks else "text"

    def start(self, fit: Fit, until_ready: Callable[[], Awaitable[None]]) -> None:
        """Starts generating. Unless the response is out of band, it first awaits `until_ready`."""
        options = self._options
        if options.max_new_tokens:  # a limit that the context cannot hold is no fault of this turn
            room = self._state.service.info.max_model_len - fit.tokens
            options = Options(**vars(options) | {"max_new_tokens": min(options.max_new_tokens, room)})
        self.input = None  # or its media would live as long as this object
        self.warnings += options.warnings  # a reply that is cancelled would never give them
        self.task = asyncio.ensure_future(self._run(fit.messages, options, until_ready))

    def release(self) -> None:
        """Adds the reply to the conversation, and lets its events go."""
        self._released.set()
        self.task.add_done_callback(lambda _: report(self._record, self._state.service.metrics))
        self.is_active, self._earlier = True, {item.id for item in self._conversation.items}
        self._output_queue.add("response.created", response=self._as_json("in_progress", output=[]))
        if not self.settings.tools:  # otherwise it may hold only calls
            self._open_message()

    def cancel(self, reason: str = "client_cancelled") -> None:
        """Stops the work, and assumes that the client has stopped playing."""
        self.task.cancel()
        self.plays_until = -math.inf
        if self.is_active:
            self._record.fail(CLIENT_LEFT, reason)
            self._cut_short("cancelled", {"reason": reason})

    def fail(self, error: Exception) -> None:
        """Stops the work, and tells the client why."""
        self.task.cancel()
        status, body = describe(error, fatal=False)
        self._record.fail(status, body["error"]["code"])
        self._cut_short("failed", {"error": {key: body["error"][key] for key in ("type", "code", "message")}})

    async def _run(
        self, messages: Messages, options: Options, until_ready: Callable[[], Awaitable[None]]
    ) -> None:
        current.set(self._record)
        if not self.is_out_of_band:
            await until_ready()
        service, speed = self._state.service, self.settings.audio.output.speed
        try:
            stream = service.stream(
                messages, options, exact_speech=False, session=self._conversation.id, speed=speed
            )
            async with stream as events:
                await self._released.wait()
                await self._relay(events)
        except Exception as error:
            self.has_failed = True
            await self._released.wait()
            self.fail(error)

    async def _relay(self, events: AsyncIterator[Event]) -> None:
        output = self.settings.audio.output
        encoder = SpeechEncoder(output.wire_format, output.speed)
        async for event in events:
            if isinstance(event, Reply):
                self._add_sound(encoder.finish())
                return self._complete(event)
            if isinstance(event, ToolCallDelta):
                self._add_to_call(event)
            elif isinstance(event, TextDelta):
                self._add_text(event.text)
            elif isinstance(event, AudioChunk):
                self._add_sound(encoder.push(event.audio))
            await self._output_queue.sent()

    def _complete(self, reply: Reply) -> None:
        self._record.status = 200
        self.warnings += reply.warnings
        if reply.spoken_text is not None:
            self._part.text, self._part.fully_spoken = reply.spoken_text, True
        if "length" in (reply.finish_reason, reply.speech_finish_reason):
            self._finish("incomplete", {"reason": "max_output_tokens"}, reply.usage)
        else:
            self._finish("completed", None, reply.usage)

    def _cut_short(self, status: str, details: dict[str, Any]) -> None:
        """Ends the response early. The history keeps only the text that was spoken."""
        self._finish(status, details)
        if self.settings.speaks:
            self._part.cut(self._part.sound_ms)

    def _finish(self, status: str, details: dict[str, Any] | None, usage: Usage | None = None) -> None:
        self.is_active = False
        self.has_begun.set()
        if self._message in self.output:
            self._close_message("completed" if status == "completed" else "incomplete")
        for call in self._calls.values():
            if call.status == "in_progress":
                self._close(call, "incomplete")
        response = self._as_json(
            status,
            status_details=details and {"type": status, **details},
            output=[item.as_json() for item in self.output],
            usage=usage and _usage_as_json(usage),
        )
        self._output_queue.add(
            "response.done", response=response, **warnings_field([*dict.fromkeys(self.warnings)])
        )

    def _open(self, item: MessageItem) -> None:
        """Adds an item to the conversation, before any that the user has added since the release."""
        self.output.append(item)
        self._add_item_event("added", item)
        if not self.is_out_of_band:
            items = enumerate(self._conversation.items, 1)
            self._conversation.insert(
                item, max((at for at, each in items if each.id in self._earlier), default=0)
            )
            self._earlier.add(item.id)

    def _close(self, item: MessageItem, status: str) -> None:
        item.status = status
        if not self.is_out_of_band:
            self._conversation.finish(item)
        self._add_item_event("done", item)

    def _open_message(self) -> None:
        if self._message not in self.output:
            self._open(self._message)
            self._message.parts.append(self._part)
            self._add_part_event("added")

    def _close_message(self, status: str) -> None:
        if self.settings.speaks:
            self._add("response.output_audio.done")
        self._add(f"{self._text_event}.done", **{self._text_field: self._part.text})
        self._add_part_event("done")
        self._close(self._message, status)

    def _add_to_call(self, delta: ToolCallDelta) -> None:
        if delta.index not in self._calls:
            self._calls[delta.index] = CallItem(call_id=delta.id, name=delta.name, status="in_progress")
            self._open(self._calls[delta.index])
        call, kind = self._calls[delta.index], "response.function_call_arguments"
        if not delta.arguments:
            return
        call.arguments += delta.arguments
        self._add_about(call, f"{kind}.delta", call_id=call.call_id, delta=delta.arguments)
        if _is_whole(call.arguments):  # the client can run it while the reply's speech is still being made
            self._add_about(
                call, f"{kind}.done", call_id=call.call_id, name=call.name, arguments=call.arguments
            )
            self._close(call, "completed")

    def _add_text(self, text: str) -> None:
        self._open_message()
        self._part.text = f"{self._part.text}{text}"
        self._add(f"{self._text_event}.delta", delta=text)
        if not self.settings.speaks:
            self.has_begun.set()

    def _add_sound(self, data: bytes) -> None:
        if data:
            self._open_message()
            self.has_begun.set()
            bytes_a_ms = self.settings.audio.output.wire_format.bytes_a_ms
            self._bytes_sent += len(data)
            self._part.sound_ms = self._bytes_sent // bytes_a_ms
            self.plays_until = max(self.plays_until, time.monotonic()) + len(data) / bytes_a_ms / 1000
            self._add("response.output_audio.delta", delta=base64.b64encode(data).decode())

    def _add(self, kind: str, **fields: Any) -> None:
        self._add_about(self._message, kind, content_index=0, **fields)

    def _add_about(self, item: MessageItem, kind: str, **fields: Any) -> None:
        self._output_queue.add(
            kind, response_id=self.id, item_id=item.id, output_index=self.output.index(item), **fields
        )

    def _add_part_event(self, change: str) -> None:
        part = {"type": self._part.type.removeprefix("output_"), self._text_field: self._part.text}
        self._add(f"response.content_part.{change}", part=part)

    def _add_item_event(self, change: str, item: MessageItem) -> None:
        kind, index = f"response.output_item.{change}", self.output.index(item)
        self._output_queue.add(kind, response_id=self.id, output_index=index, item=item.as_json())

    def _as_json(self, status: str, **fields: Any) -> dict[str, Any]:
        return {
            "object": "realtime.response",
            "id": self.id,
            "conversation_id": None if self.is_out_of_band else self._conversation.id,
            "status": status,
            "status_details": None,
            "output_modalities": ["audio" if self.settings.speaks else "text"],
            "max_output_tokens": self.settings.max_output_tokens,
            "audio": {"output": self.settings.audio.output.model_dump(exclude_none=True)},
            "metadata": self._changes.metadata,
            **fields,
        }


def _is_whole(arguments: str) -> bool:
    try:
        return arguments.endswith("}") and isinstance(json.loads(arguments), dict)
    except (ValueError, RecursionError):
        return False


def _usage_as_json(usage: Usage) -> dict[str, Any]:
    details = dict(vars(usage.prompt_tokens_details))
    details["image_tokens"] += details.pop("video_tokens")  # the protocol has no video
    return {
        "total_tokens": usage.total_tokens,
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "input_token_details": details,
        "output_token_details": vars(usage.completion_tokens_details),
    }
