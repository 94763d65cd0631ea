"""Runs a LiveKit agent with no room, or a speech class: with_livekit.py SCENARIO PORT."""

import asyncio
import logging
import time
from contextlib import asynccontextmanager

import aiohttp
from caller import INTERRUPTED, KEY, LONG_RESULT, RATE, SENTENCE, main
from livekit import rtc
from livekit.agents import Agent, AgentSession, function_tool, stt
from livekit.agents.utils import http_context
from livekit.agents.voice import io
from livekit.plugins import openai


class Microphone(io.AudioInput):
    def __init__(self, caller):
        super().__init__(label="microphone")
        self.caller = caller

    async def __anext__(self):
        sound = await self.caller.microphone.get()
        return rtc.AudioFrame(sound, RATE, 1, len(sound) // 2)


class Speaker(io.AudioOutput):
    def __init__(self, caller):
        super().__init__(label="speaker", capabilities=io.AudioOutputCapabilities(pause=False))
        self.caller = caller

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self.caller.seconds_heard:
            self.on_playback_started(created_at=time.time())
        if not self.caller.is_interrupting:
            self.caller.heard[-1] += frame.data.tobytes()

    def flush(self):
        super().flush()
        if len(self.caller.heard) - 1 != INTERRUPTED:
            self.finish(interrupted=False)

    def clear_buffer(self):
        self.finish(interrupted=True)

    def finish(self, interrupted):
        if seconds := self.caller.seconds_heard:
            self.caller.end_reply()
            self.on_playback_finished(playback_position=seconds, interrupted=interrupted)


def note_errors(caller):
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: caller.errors.append(handler.format(record))
    # LiveKit logs this for any reply that reaches its limit, as all of a stand-in's do, and then goes on.
    handler.addFilter(lambda record: "response incomplete: max_output_tokens" not in handler.format(record))
    logging.basicConfig(level=logging.INFO, handlers=[handler, logging.StreamHandler()])


@asynccontextmanager
async def started(agent, caller, address):
    note_errors(caller)
    async with aiohttp.ClientSession() as http:  # a LiveKit job would supply this
        model = openai.realtime.RealtimeModel(base_url=f"http://{address}/v1", api_key=KEY, http_session=http)
        # Otherwise the session mutes the caller for 3 s, while an echo canceller settles.
        session = AgentSession(llm=model, aec_warmup_duration=None)
        session.input.audio, session.output.audio = Microphone(caller), Speaker(caller)
        await session.start(agent, record=False)
        agent.realtime_llm_session.on("openai_server_event_received", caller.events.append)
        yield session
        await caller.until(lambda: session.current_speech is None)  # or closing would interrupt it
        await session.aclose()


async def conversation(caller, address):
    async with started(Agent(instructions="Be brief."), caller, address) as session:
        session.generate_reply(instructions="Say hello.")
        await caller.call()


async def function_call(caller, address):
    @function_tool
    async def tide() -> str:
        """Gives the time of high water."""
        return LONG_RESULT

    async with started(Agent(instructions="Be brief.", tools=[tide]), caller, address) as session:
        session.generate_reply(
            user_input="When?", tool_choice={"type": "function", "function": {"name": "tide"}}
        )
        await caller.until(lambda: len(caller.heard) > 1)


async def video(caller, address):
    async def send(image):
        frame = rtc.VideoFrame(*image.size, rtc.VideoBufferType.RGBA, image.convert("RGBA").tobytes())
        agent.realtime_llm_session.push_video(frame)

    async with started(agent := Agent(instructions="Be brief."), caller, address):
        await caller.film(send)


async def transcription(caller, address):
    async def send():
        async for frame in Microphone(caller):
            stream.push_frame(frame)

    async def receive():
        async for event in stream:
            if event.type == stt.SpeechEventType.FINAL_TRANSCRIPT:
                caller.transcripts.append(event.alternatives[0].text)

    note_errors(caller)
    model = openai.STT(base_url=f"http://{address}/v1", api_key=KEY, use_realtime=True)
    async with http_context.open(), model, model.stream() as stream:
        tasks = [asyncio.create_task(work) for work in (send(), receive())]
        await caller.dictate()
        for task in tasks:
            task.cancel()


async def speech(caller, address):
    note_errors(caller)
    async with openai.TTS(base_url=f"http://{address}/v1", api_key=KEY) as tts:
        caller.heard[-1] += (await tts.synthesize(SENTENCE).collect()).data.tobytes()
    caller.end_reply()


if __name__ == "__main__":
    main(
        conversation=conversation,
        function_call=function_call,
        speech=speech,
        transcription=transcription,
        video=video,
    )
