"""Bodies of very many small JSON values."""

import asyncio
import json
import tracemalloc

import pytest

from qwen25_omni_neuron.inputs.limits import MAX_MESSAGES, MAX_TOOL_CALLS
from qwen25_omni_neuron.inputs.messages.parsing import MAX_PARTS
from qwen25_omni_neuron.serving.chat.request import ChatBody
from qwen25_omni_neuron.serving.http import json_parsing
from qwen25_omni_neuron.serving.http.errors import HttpError, validated
from qwen25_omni_neuron.serving.http.json_parsing import MAX_VALUES, has_more_values, parse_json


def zeros(count):
    return f"[{'0,' * (count - 1)}0]"


def peak_of_refusal(work, said):
    """The most bytes that Python holds while `work` runs and is refused."""
    tracemalloc.start()
    try:
        with pytest.raises(HttpError, match=said):
            work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
@pytest.mark.parametrize(
    ("value", "count"),
    [
        ([1, [2, 3], {"a": None}], 6),
        ({"a,[{": ",,[[{{"}, 1),
        (['",[', "\\", ',\\",', "\\\\", 0], 5),
        ([[], {}], 4),
    ],
)
def test_values_are_counted_wherever_a_slice_ends(monkeypatch, size, value, count):
    monkeypatch.setattr(json_parsing, "SLICE", size)
    assert [has_more_values(json.dumps(value), limit) for limit in (count - 1, count)] == [True, False]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_limit_is_exact_in_any_encoding(encoding):
    def body(count):
        return f'["∀",{zeros(count - 1)[1:]}'.encode(encoding)  # in UTF-16, this sign has a quote's byte

    assert asyncio.run(parse_json(body(MAX_VALUES))) == ["∀", *[0] * (MAX_VALUES - 1)]
    with pytest.raises(HttpError, match="500,000 values"):
        asyncio.run(parse_json(body(MAX_VALUES + 1)))


def test_the_largest_conversation_is_within_the_limit():
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    message = {
        "role": "assistant",
        "content": [{"type": "text", "text": "a"}] * (MAX_PARTS // MAX_MESSAGES),
        "tool_calls": [call] * (MAX_TOOL_CALLS // MAX_MESSAGES),
    }
    assert not has_more_values(json.dumps({"messages": [message] * MAX_MESSAGES}), MAX_VALUES)


def test_too_many_values_are_refused_before_they_are_made():
    body = b"[" + b"[]," * 3_000_000 + b"0]"
    assert peak_of_refusal(lambda: asyncio.run(parse_json(body)), "values") < 2 * len(body)


def test_only_the_first_of_many_bad_items_is_worded():
    raw = {"messages": [0] * 20_000}
    assert peak_of_refusal(lambda: validated(ChatBody, raw), r"messages\.0: ") < 150 * 20_000


def test_a_bad_field_may_have_half_a_character_in_its_name():
    with pytest.raises(HttpError, match="audio"):
        validated(ChatBody, {"messages": [{}], "audio": {"\ud800": 0}})


def test_every_route_that_takes_json_has_the_limit(http):
    routes = [
        path
        for path, methods in http.get("/openapi.json").json()["paths"].items()
        if "application/json" in methods.get("post", {}).get("requestBody", {}).get("content", ())
    ]
    assert len(routes) == 7
    for route in routes:
        response = http.post(route, content=zeros(MAX_VALUES + 1))
        assert (response.status_code, response.json()["error"]["code"]) == (400, "limit_exceeded")
