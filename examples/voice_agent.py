"""A pipecat voice agent on a running `qwen25-omni serve`. Wear headphones, or it interrupts itself.

qwen25-omni serve compiled --served-model-name gpt-realtime-2.1    # the name that pipecat asks for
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
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.transports.base_transport import BaseTransport
from pipecat.workers.runner import WorkerRunner


async def converse(transport: BaseTransport, url: str = "ws://127.0.0.1:8000/v1/realtime") -> None:
    """Greets the user, and then answers whatever they say. Any of pipecat's transports will do."""
    model = OpenAIRealtimeLLMService(base_url=url, api_key=os.environ.get("QWEN25_OMNI_API_KEY") or "none")
    history = LLMContextAggregatorPair(LLMContext([{"role": "user", "content": "Say hello."}]))
    steps = [transport.input(), history.user(), model, transport.output(), history.assistant()]
    worker, runner = PipelineWorker(Pipeline(steps)), WorkerRunner()
    await worker.queue_frame(LLMRunFrame())
    await runner.add_workers(worker)
    await runner.run()


if __name__ == "__main__":
    from pipecat.transports.local.audio import LocalAudioTransport, LocalAudioTransportParams

    devices = LocalAudioTransport(LocalAudioTransportParams(audio_in_enabled=True, audio_out_enabled=True))
    asyncio.run(converse(devices, *sys.argv[1:]))
