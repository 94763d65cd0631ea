"""A pipecat voice agent on a running `qwen25-omni serve`. Wear headphones, or it interrupts itself.

qwen25-omni serve compiled --served-model-name gpt-realtime-2.1    # the name that pipecat asks for
# A random stand-in never stops, so for one add --max-new-tokens 60 --max-speech-tokens 100
pip install "pipecat-ai[local]"    # in an environment of its own; it needs PortAudio
ORT_DISABLE_TELEMETRY=1 python examples/voice_agent.py [URL]
"""

import asyncio
import os
import sys

from pipecat.frames.frames import LLMRunFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.transports.base_transport import BaseTransport
from pipecat.workers.runner import WorkerRunner


async def converse(transport: BaseTransport, url: str = "ws://127.0.0.1:8000/v1/realtime") -> None:
    """Greets the user with the shop's hours, and then answers them. Any of pipecat's transports will do."""
    # The model may not call a tool by itself, so force one. pipecat sets that only for the whole session.
    session = events.SessionProperties(
        tool_choice="required",
        audio=events.AudioConfiguration(
            input=events.AudioInput(
                transcription=events.InputAudioTranscription(),
                # It answers a finished sentence sooner than the default, and waits for the rest of any other.
                turn_detection=events.SemanticTurnDetection(),
            )
        ),
    )
    model = OpenAIRealtimeLLMService(
        base_url=url,
        api_key=os.environ.get("QWEN25_OMNI_API_KEY") or "none",
        settings=OpenAIRealtimeLLMService.Settings(session_properties=session),
    )

    async def hours(params: FunctionCallParams) -> None:
        """Gives the hours for which the shop is open today."""
        session.tool_choice = "auto"  # or the reply to this result would be another call
        await model.send_client_event(
            events.SessionUpdateEvent(session=events.SessionProperties(tool_choice="auto"))
        )
        await params.result_callback("From 9:00 to 17:30")

    greeting = {"role": "user", "content": "Say hello, and tell me when you are open."}
    history = LLMContextAggregatorPair(LLMContext([greeting], tools=[hours]))
    steps = [transport.input(), history.user(), model, transport.output(), history.assistant()]
    worker, runner = PipelineWorker(Pipeline(steps)), WorkerRunner()

    @worker.event_handler("on_pipeline_error")
    async def hang_up(*_: object) -> None:
        """pipecat does not reconnect, so a call that the server has ended would go on in silence."""
        await worker.cancel()

    await worker.queue_frame(LLMRunFrame())
    await runner.add_workers(worker)
    await runner.run()


if __name__ == "__main__":
    from pipecat.transports.local.audio import LocalAudioTransport, LocalAudioTransportParams

    devices = LocalAudioTransport(LocalAudioTransportParams(audio_in_enabled=True, audio_out_enabled=True))
    asyncio.run(converse(devices, *sys.argv[1:]))
