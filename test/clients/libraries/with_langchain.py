"""LangChain's ChatOpenAI."""

import operator
from functools import reduce

import pytest
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from weather import MESSAGES, MODEL, QUESTION, Answer, Station


@pytest.mark.parametrize("method", [{}, {"method": "function_calling"}], ids=["default", "function_calling"])
def test_output_is_structured(method):
    model = ChatOpenAI(model=MODEL).with_structured_output(Answer, **method)
    assert isinstance(model.invoke(QUESTION), Answer)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_call_makes_the_round_trip(is_streamed):
    station, model = Station(), ChatOpenAI(model=MODEL)
    forecast = tool(station.forecast)
    forced = model.bind_tools([forecast], tool_choice="any")
    first = (
        reduce(operator.add, forced.stream(MESSAGES, stream_usage=True))
        if is_streamed
        else forced.invoke(MESSAGES)
    )
    results = [forecast.invoke(call) for call in first.tool_calls]
    second = model.bind_tools([forecast]).invoke([*MESSAGES, first, *results], max_tokens=4)
    station.check_round_trip(first.usage_metadata["total_tokens"], second.usage_metadata["input_tokens"])
