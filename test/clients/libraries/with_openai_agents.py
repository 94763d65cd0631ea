"""OpenAI's Agents SDK, which uses /v1/responses."""

import asyncio

import pytest
from agents import Agent, ModelSettings, Runner, function_tool
from weather import GREETING, MODEL, QUESTION, Answer, Station


async def run_streamed(agent, text):
    result = Runner.run_streamed(agent, text)
    async for _ in result.stream_events():
        pass
    return result


@pytest.fixture(scope="module")
def loop():
    with asyncio.Runner() as loop:  # the SDK's connections outlive a run
        yield loop


def test_an_agent_answers(loop):
    agent = Agent(name="Greeter", instructions="Be brief.", model=MODEL)
    assert loop.run(Runner.run(agent, GREETING)).final_output


@pytest.mark.parametrize("run", [Runner.run, run_streamed])
def test_a_call_makes_the_round_trip(loop, run):
    station = Station()
    agent = Agent(
        name="Forecaster",
        model=MODEL,
        tools=[function_tool(station.forecast)],
        model_settings=ModelSettings(tool_choice="required"),
        output_type=Answer,
    )
    result = loop.run(run(agent, QUESTION))
    first, second, *_ = result.raw_responses
    station.check_round_trip(first.usage.total_tokens, second.usage.input_tokens)
    assert isinstance(result.final_output, Answer)
