"""Runs examples/voice_agent.py, an agent with a tool, or a speech class: with_pipecat.py SCENARIO PORT."""

import asyncio
import json
import runpy
from pathlib import Path

from caller import KEY, LONG_RESULT, RATE, SENTENCE, main
from loguru import logger
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.stt import OpenAIRealtimeSTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.tests.utils import run_test
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import BaseTransport, TransportParams
from pipecat.workers.runner import WorkerRunner

EXAMPLE = Path(__file__).parents[2] / "examples" / "voice_agent.py"
PARAMS = TransportParams(
    audio_in_enabled=True,
    audio_out_enabled=True,
    audio_out_end_silence_secs=0,
    audio_out_write_timeout_secs=120,
)


class Device:
    def __init__(self, caller):
        super().__init__(PARAMS)
        self.caller = caller

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)


class Microphone(Device, BaseInputTransport):
    async def start(self, frame):
        await super().start(frame)
        self.sending = asyncio.create_task(self.send())

    async def send(self):
        while True:
            await self.push_audio_frame(
                frames.InputAudioRawFrame(await self.caller.microphone.get(), RATE, 1)
            )


class Speaker(Device, BaseOutputTransport):
    async def write_audio_frame(self, frame):
        if self.caller.is_interrupting:
            await self.caller.until(lambda: not self.caller.is_interrupting)
            return False
        self.caller.heard[-1] += frame.audio
        return True

    async def push_frame(self, frame, *direction):
        if isinstance(frame, frames.TTSStoppedFrame | frames.InterruptionFrame):
            self.caller.end_reply()
        await super().push_frame(frame, *direction)


class Line(BaseTransport):
    def __init__(self, caller):
        super().__init__()
        self.microphone, self.speaker = Microphone(caller), Speaker(caller)

    def input(self):
        return self.microphone

    def output(self):
        return self.speaker


def note_errors(caller):
    logger.add(lambda message: caller.errors.append(str(message)), level="ERROR")


def note_events(caller):
    def noting(message, parse=events.parse_server_event):
        caller.events.append(json.loads(message))
        return parse(message)

    events.parse_server_event = noting


async def conversation(caller, address):
    note_errors(caller)
    note_events(caller)
    line, converse = Line(caller), runpy.run_path(str(EXAMPLE))["converse"]
    agent = asyncio.create_task(converse(line, f"ws://{address}/v1/realtime"))
    await caller.call()
    await line.microphone.push_frame(frames.CancelWorkerFrame())
    await agent


async def ending(caller, address):
    note_events(caller)
    await runpy.run_path(str(EXAMPLE))["converse"](Line(caller), f"ws://{address}/v1/realtime")


async def function_call(caller, address):
    async def tide(params):
        """Gives the time of high water."""
        await model.send_client_event(
            events.SessionUpdateEvent(session=events.SessionProperties(tool_choice="none"))
        )
        await params.result_callback(LONG_RESULT)

    note_errors(caller)
    note_events(caller)
    forced = OpenAIRealtimeLLMService.Settings(
        session_properties=events.SessionProperties(tool_choice="required")
    )
    line, model = (
        Line(caller),
        OpenAIRealtimeLLMService(base_url=f"ws://{address}/v1/realtime", api_key=KEY, settings=forced),
    )
    history = LLMContextAggregatorPair(LLMContext([{"role": "user", "content": "When?"}], tools=[tide]))
    worker = PipelineWorker(
        Pipeline([line.input(), history.user(), model, line.output(), history.assistant()])
    )
    await worker.queue_frame(frames.LLMRunFrame())
    await (runner := WorkerRunner()).add_workers(worker)
    agent = asyncio.create_task(runner.run())
    await caller.until(lambda: len(caller.heard) > 1)
    await worker.cancel()
    await agent


async def video(caller, address):
    async def send(image):
        await worker.queue_frame(frames.InputImageRawFrame(image.tobytes(), image.size, "RGB"))

    note_errors(caller)
    note_events(caller)
    line, model = Line(caller), OpenAIRealtimeLLMService(base_url=f"ws://{address}/v1/realtime", api_key=KEY)
    worker = PipelineWorker(Pipeline([line.input(), model, line.output()]))
    await (runner := WorkerRunner()).add_workers(worker)
    agent = asyncio.create_task(runner.run())
    await caller.until(lambda: any(each["type"] == "session.updated" for each in caller.events))
    await caller.film(send)
    await worker.cancel()
    await agent


async def transcription(caller, address):
    class Scribe(FrameProcessor):
        async def process_frame(self, frame, direction):
            await super().process_frame(frame, direction)
            if isinstance(frame, frames.TranscriptionFrame):
                caller.transcripts.append(frame.text)
            await self.push_frame(frame, direction)

    note_errors(caller)
    stt = OpenAIRealtimeSTTService(
        base_url=f"ws://{address}/v1/realtime", api_key=KEY, turn_detection={"type": "server_vad"}
    )
    worker = PipelineWorker(Pipeline([Microphone(caller), stt, Scribe()]))
    await (runner := WorkerRunner()).add_workers(worker)
    agent = asyncio.create_task(runner.run())
    await caller.until(lambda: stt._session_ready)
    await caller.dictate()
    await worker.cancel()
    await agent


async def speech(caller, address):
    note_errors(caller)
    # By default it gives up after 3 s without audio, which a busy CPU can take.
    tts = OpenAITTSService(base_url=f"http://{address}/v1", api_key=KEY, stop_frame_timeout_s=120)
    made, _ = await run_test(tts, frames_to_send=[frames.TTSSpeakFrame(SENTENCE)], start_timeout=60)
    caller.heard[-1] += b"".join(each.audio for each in made if isinstance(each, frames.TTSAudioRawFrame))
    caller.end_reply()


if __name__ == "__main__":
    main(
        conversation=conversation,
        ending=ending,
        function_call=function_call,
        speech=speech,
        transcription=transcription,
        video=video,
    )
