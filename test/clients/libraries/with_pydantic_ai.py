"""Pydantic AI, whose `openai:` models use /v1/responses, and whose `openai-chat:` models use chat."""

import pytest
from pydantic_ai import Agent, ModelResponse, NativeOutput
from weather import GREETING, MODEL, QUESTION, Answer, Station

pytestmark = pytest.mark.parametrize("model", [f"openai:{MODEL}", f"openai-chat:{MODEL}"])


def test_text_is_streamed(model):
    result = Agent(model, instructions="Be brief.").run_stream_sync(GREETING)
    assert "".join(result.stream_text(delta=True))


def test_output_is_typed(model):
    assert isinstance(Agent(model, output_type=Answer).run_sync(QUESTION).output, Answer)


def test_a_call_makes_the_round_trip(model):
    def forced_at_first(context):
        return {"tool_choice": "required" if context.run_step == 1 else "auto"}

    station = Station()
    agent = Agent(
        model, tools=[station.forecast], model_settings=forced_at_first, output_type=NativeOutput(Answer)
    )
    result = agent.run_sync(QUESTION)
    first, second, *_ = (each.usage for each in result.all_messages() if isinstance(each, ModelResponse))
    station.check_round_trip(first.total_tokens, second.input_tokens)
    assert isinstance(result.output, Answer)
