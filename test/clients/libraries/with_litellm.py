"""LiteLLM's chat and transcription, through its `openai/` provider."""

import subprocess

import litellm
import pytest
import soundfile
from weather import MESSAGES, MODEL, QUESTION, Answer, Forecast, Station

NAME = f"openai/{MODEL}"
TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": Forecast.model_json_schema()}}]


def streamed(**options):
    chunks = litellm.completion(**options, stream=True, stream_options={"include_usage": True})
    return litellm.stream_chunk_builder(list(chunks))


def test_output_is_structured():
    completion = litellm.completion(model=NAME, messages=MESSAGES, response_format=Answer)
    Answer.model_validate_json(completion.choices[0].message.content, strict=True)


@pytest.mark.parametrize("complete", [litellm.completion, streamed])
def test_a_call_makes_the_round_trip(complete):
    station = Station()
    first = complete(model=NAME, messages=MESSAGES, tools=TOOLS, tool_choice="required")
    messages = station.answered(first.choices[0].message)
    second = complete(model=NAME, messages=messages, tools=TOOLS, max_tokens=4)
    station.check_round_trip(first.usage.total_tokens, second.usage.prompt_tokens)


def test_speech_is_transcribed(tmp_path):
    recording = tmp_path / "question.wav"
    subprocess.run(["espeak-ng", "-w", recording, QUESTION], check=True)
    with recording.open("rb") as file:
        transcript = litellm.transcription(model=NAME, file=file)
    assert transcript.text
    assert transcript.duration == pytest.approx(soundfile.info(recording).duration, abs=0.01)
