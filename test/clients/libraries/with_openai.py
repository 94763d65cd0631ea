"""OpenAI's own helpers, which parse and assemble what the server sends."""

import pytest
from openai import OpenAI, pydantic_function_tool
from weather import GREETING, MESSAGES, MODEL, QUESTION, Answer, Forecast, Station

TOOLS = [pydantic_function_tool(Forecast)]


@pytest.fixture
def client():
    with OpenAI() as client:
        yield client


@pytest.fixture(params=["parse", "stream"])
def complete(request, client):
    def streamed(**options):
        with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    return streamed if request.param == "stream" else client.chat.completions.parse


@pytest.fixture(params=["parse", "stream"])
def respond(request, client):
    def streamed(**options):
        with client.responses.stream(**options) as stream:
            return stream.get_final_response()

    return streamed if request.param == "stream" else client.responses.parse


def test_a_completion_is_parsed(complete):
    completion = complete(model=MODEL, messages=MESSAGES, response_format=Answer)
    assert isinstance(completion.choices[0].message.parsed, Answer)


def test_a_completions_call_makes_the_round_trip(complete, client):
    station = Station()
    first = complete(model=MODEL, messages=MESSAGES, tools=TOOLS, tool_choice="required")
    messages = station.answered(first.choices[0].message)
    second = client.chat.completions.create(model=MODEL, messages=messages, tools=TOOLS, max_tokens=4)
    station.check_round_trip(first.usage.total_tokens, second.usage.prompt_tokens)


def test_a_response_is_the_same_whole_and_streamed(client):
    request = {"model": MODEL, "instructions": "Be brief.", "input": GREETING, "max_output_tokens": 16}
    whole = client.responses.create(**request)
    events = list(client.responses.create(**request, stream=True))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == events[-1].response.output_text == whole.output_text != ""


def test_a_response_is_parsed(respond):
    assert isinstance(respond(model=MODEL, input=QUESTION, text_format=Answer).output_parsed, Answer)


def test_a_responses_call_makes_the_round_trip(respond):
    station = Station()
    request = {"model": MODEL, "tools": TOOLS, "text_format": Answer}
    first = respond(**request, input=MESSAGES, tool_choice="required")
    results = [
        {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": station.forecast(**dict(call.parsed_arguments)),
        }
        for call in first.output
    ]
    second = respond(**request, input=[*MESSAGES, *first.output, *results])
    station.check_round_trip(first.usage.total_tokens, second.usage.input_tokens)
