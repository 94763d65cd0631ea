"""Makes the user's sound into turns, and has them answered and transcribed."""

import asyncio
import math
import time
from contextlib import suppress
from typing import NamedTuple

import soxr

from qwen25_omni_neuron.errors import OmniError
from qwen25_omni_neuron.inputs.audio.reading import SAMPLE_RATE
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.websockets import new_id
from qwen25_omni_neuron.serving.realtime.audio_settings import TurnDetection
from qwen25_omni_neuron.serving.realtime.camera import Camera
from qwen25_omni_neuron.serving.realtime.formats import Format
from qwen25_omni_neuron.serving.realtime.items import FrameItem, MessageItem, TurnItem
from qwen25_omni_neuron.serving.realtime.listening import InputBuffer, TurnEvent
from qwen25_omni_neuron.serving.realtime.prefill import Prefiller
from qwen25_omni_neuron.serving.realtime.reading import AUDIO_TOKEN_MS, longest_clip_ms, read_sound
from qwen25_omni_neuron.serving.realtime.replies import Replies
from qwen25_omni_neuron.serving.realtime.response import Response
from qwen25_omni_neuron.serving.realtime.state import SessionState
from qwen25_omni_neuron.serving.realtime.window import Fit
from qwen25_omni_neuron.transcription.silence import sounding_frames

LEAST_COMMIT_MS = 100  # as OpenAI's clients expect
EVENT = "input_audio_buffer"


class _EarlyStart(NamedTuple):
    """A turn that may be over, with its speculative reply. The client knows of neither yet."""

    turn: TurnItem
    fit: Fit
    response: Response


class TurnTaker:
    """Owns a session's input buffer and camera. It commits turns, and starts their prefills and replies."""

    def __init__(self, state: SessionState, replies: Replies) -> None:
        self._state, self._replies, self._transcriber = state, replies, replies.transcriber
        self._buffer, self._camera = self._new_buffer(0), Camera(state)
        self.prefiller = Prefiller(state, self._fit_so_far)
        self.item_id = new_id("item")  # of the item that the buffer will become
        self.is_listening = True
        self._follows_detection = False  # the buffer begins where a detected turn ended
        self._early: _EarlyStart | None = None
        self._timed: Response | None = None  # the reply from whose end the user's silence is counted

    @property
    def _is_in_a_turn(self) -> bool:
        """Whether the detector has found speech that has not ended yet."""
        return self._buffer.turn_ms is not None

    async def hears_speech(self) -> bool:
        """Whether the user is speaking, also where the client finds the turns itself."""
        return self._is_in_a_turn if self._state.settings.detection else await self._buffer.ends_in_speech()

    async def append(self, data: bytes) -> None:
        """Adds sound, and acts on the turns in it."""
        if not self.is_listening:
            return None
        if not (detection := self._state.settings.detection):
            self._buffer.append(data)
            return self._prefill()
        self._time_silence()
        async for change in self._buffer.detect(data, detection):
            if change is TurnEvent.STARTED:
                self._turn_started(detection)
            elif change is TurnEvent.PAUSED:
                await self._start_early(detection)
            elif change is TurnEvent.RESUMED:
                self.discard_early_start()
            else:
                await self._turn_ended(detection, timed_out=change is TurnEvent.TIMED_OUT)
                self._time_silence()
        if self._is_in_a_turn:
            self._state.note_activity()
        self._prefill()

    def add_picture(self, item: MessageItem) -> MessageItem | None:
        """Handles a lone picture. Returns the item to add, or None if it was added as a camera's frame."""
        if not (frame := item.parts[0].frame):
            return item
        buffer, item.parts[0].frame = self._buffer, None
        picture = FrameItem(**vars(item), frame=frame, at_ms=buffer.end_ms)
        start_ms = buffer.turn_start(self._state.settings.detection)
        is_added = self._camera.add(picture, start_ms, buffer.pause_ms)
        return None if is_added else picture

    async def commit(self) -> None:
        """Makes a turn of all the sound since the last one."""
        buffer, detection = self._buffer, self._state.settings.detection
        clip, lost_ms = buffer.whole_clip()
        if (lacking_ms := LEAST_COMMIT_MS - len(clip) // buffer.format.bytes_a_ms) > 0:
            if detection or not clip:
                raise _empty(f"has less than {LEAST_COMMIT_MS} ms. Append more before you commit")
            clip += buffer.format.silence(lacking_ms)  # a tap on a talk button must not end pipecat's call
        is_leftover = detection and self._follows_detection and not self._is_in_a_turn
        if is_leftover and await asyncio.to_thread(_is_silent, clip, buffer.format):
            raise _empty("has only silence, since turn detection has committed the speech")
        turn = await self._read(clip, buffer.whole_start_ms)
        if lost_ms:
            turn.warnings.append(
                f"The oldest {lost_ms / 1000:g} s of this turn were dropped, as the audio buffer holds "
                f"{longest_clip_ms(self._state.service) / 1000:g} s. Commit it or clear it sooner."
            )
        fit = await self._fit(turn)
        if self._is_in_a_turn:
            self._state.output_queue.add(
                f"{EVENT}.speech_stopped", audio_end_ms=buffer.end_ms, item_id=turn.id
            )
        self._add(turn, fit)
        buffer.take_all()
        self.item_id, self._follows_detection = new_id("item"), False

    async def stop_listening(self) -> None:
        """Takes no more sound. Speech that is under way becomes a last turn, so that it is transcribed."""
        async with self._state.lock:
            self.is_listening = False
            self.prefiller.stop()
            self.discard_early_start()
            if await self.hears_speech():
                with suppress(OmniError):  # `abandon` then tells the client
                    await self.commit()

    def abandon(self, error: Exception) -> None:
        """Fails the transcript of a turn whose start the client has heard of, and that will never end."""
        if self._is_in_a_turn:
            self._transcriber.fail(self.item_id, error)

    def clear(self) -> None:
        """Empties the buffer, and takes up the session's format."""
        self._buffer, self.item_id = self._new_buffer(self._buffer.end_ms), new_id("item")
        self._follows_detection = False
        self.prefiller.stop()

    def take_settings(self) -> None:
        """Follows a change of the session's settings. The user's silence counts from now."""
        if self._buffer.format != self._state.settings.audio.input.wire_format:
            self.clear()
        self._buffer.idle_from = max(self._buffer.idle_from, self._buffer.end_ms)

    def discard_early_start(self) -> list[asyncio.Future[None]]:
        """Throws away the reply that was started in a pause. Returns its task, if there was one."""
        if not (early := self._early):
            return []
        self._early = None
        early.response.cancel()
        return [early.response.task]

    def _new_buffer(self, start_ms: int) -> InputBuffer:
        form, service = self._state.settings.audio.input.wire_format, self._state.service
        return InputBuffer(form, longest_clip_ms(service), service.smart_turn, start_ms)

    def _prefill(self) -> None:
        buffer, settings = self._buffer, self._state.settings
        # Once the buffer is full, its start moves on with each append, and nothing could be reused.
        is_growing = self._is_in_a_turn if settings.detection else not buffer.is_overflowing
        if settings.type == "realtime" and is_growing and not (buffer.pause_ms or self._replies.is_replying):
            start_ms = buffer.turn_start(settings.detection)
            self.prefiller.follow(start_ms, buffer.end_ms, self._camera.whole_pairs(start_ms))

    async def _fit_so_far(self) -> Fit:
        buffer, detection = self._buffer, self._state.settings.detection
        turn = await self._read(buffer.clip_so_far(detection), buffer.turn_start(detection))
        async with self._state.lock:
            return await self._fit_frames(turn)

    def _time_silence(self) -> None:
        """Sets the start of the idle timeout: the moment when the last reply finishes playing."""
        buffer, latest = self._buffer, self._replies.latest
        if self._replies.is_replying or self._replies.awaits_result:
            buffer.idle_from, self._timed = math.inf, None
        elif latest and latest is not self._timed:
            unplayed_ms = 1000 * max(0, latest.plays_until - time.monotonic())
            buffer.idle_from, self._timed = buffer.end_ms + unplayed_ms, latest

    def _turn_started(self, detection: TurnDetection) -> None:
        start = self._buffer.turn_ms
        self._state.output_queue.add(f"{EVENT}.speech_started", audio_start_ms=start, item_id=self.item_id)
        if detection.interrupt_response:
            self._replies.interrupt("turn_detected")

    async def _start_early(self, detection: TurnDetection) -> None:
        if detection.create_response and not self._replies.is_replying:
            with suppress(OmniError):  # a confirmed turn will hit the same error, and report it
                fit = await self._fit(turn := await self._read_detected())
                self._early = _EarlyStart(turn, fit, self._replies.prepare(fit))

    async def _turn_ended(self, detection: TurnDetection, timed_out: bool) -> None:
        buffer, output_queue = self._buffer, self._state.output_queue
        end = {"audio_end_ms": buffer.pause_ms, "item_id": self.item_id}
        if timed_out:
            self._state.is_user_silent = True
            output_queue.add(f"{EVENT}.timeout_triggered", audio_start_ms=buffer.turn_ms, **end)
        else:
            self._state.note_activity()
            output_queue.add(f"{EVENT}.speech_stopped", **end)
        try:
            await self._commit_detected(detection)
        except OmniError as error:  # the rest of the sound must still be heard
            output_queue.add_error(error)
        finally:
            buffer.take_detected()
            self.item_id, self._follows_detection = new_id("item"), True

    async def _commit_detected(self, detection: TurnDetection) -> None:
        if (early := self._early) and not early.response.has_failed:
            self._early = None
            self._add(early.turn, early.fit)
            return self._replies.release(early.response)
        self.discard_early_start()
        turn = await self._read_detected()
        try:
            fit = await self._fit(turn)
        except OmniError:
            self._transcriber.add(turn)  # so that the words are not lost
            raise
        self._add(turn, fit)
        if detection.create_response:
            self._replies.answer(fit)

    async def _read_detected(self) -> TurnItem:
        assert self._buffer.turn_ms is not None
        return await self._read(self._buffer.detected_clip(), self._buffer.turn_ms)

    async def _read(self, clip: bytes, start_ms: int) -> TurnItem:
        item_id, sound = self.item_id, await read_sound(self._state.service, clip, self._buffer.format)
        return TurnItem(parts=[sound], id=item_id, start_ms=start_ms)

    async def _fit_frames(self, turn: TurnItem) -> Fit:
        """Makes room for a turn with as many of its frames as fit."""
        budget, end_ms = self._camera.budget, turn.start_ms + turn.parts[0].sound_ms
        while True:
            try:
                return await self._state.fit(self._camera.film(turn, end_ms, budget))
            except HttpError:
                if not (turn.frames and self._state.settings.retention):
                    raise
                budget //= 2

    async def _fit(self, turn: TurnItem) -> Fit:
        """Fits the history with a new turn. If the turn alone is too long, the model hears only its end."""
        self.prefiller.stop()
        state, (part,) = self._state, turn.parts
        items = [*state.conversation.items, turn]
        try:
            return await self._fit_frames(turn)
        except HttpError:
            excess = await asyncio.to_thread(state.window(items).excess)
            heard_ms = part.sound_ms - (excess + 1) * AUDIO_TOKEN_MS
            if not state.settings.retention or not LEAST_COMMIT_MS <= heard_ms < part.sound_ms:
                raise
        form = self._buffer.format
        heard = await read_sound(state.service, part.sound[-int(heard_ms) * form.bytes_a_ms :], form)
        part.media = heard.media
        turn.warnings.append(
            f"The model hears only the last {heard_ms / 1000:g} s of this turn. No more fits beside the "
            "instructions, the tools and the system items."
        )
        return await state.fit(items)

    def _add(self, turn: TurnItem, fit: Fit) -> None:
        conversation = self._state.conversation
        self._camera.give(turn)
        conversation.drop(fit.dropped)
        previous = conversation.id_before(len(conversation.items))
        self._state.output_queue.add(f"{EVENT}.committed", item_id=turn.id, previous_item_id=previous)
        conversation.insert(turn)
        self._transcriber.add(turn)


def _empty(cause: str) -> HttpError:
    return HttpError(400, "input_audio_buffer_commit_empty", f"The audio buffer {cause}.")


def _is_silent(clip: bytes, form: Format) -> bool:
    return not sounding_frames(soxr.resample(form.as_floats(clip), form.rate, SAMPLE_RATE)).any()
