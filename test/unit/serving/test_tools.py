"""Tools and structured output on both routes, through the official client's helpers."""

import json
from typing import Literal

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from support.builds import user
from support.responses import checked_events, checked_response
from support.serving import MODEL

ASKED = user("Light, please.")


class Switch(BaseModel):
    """Has so few values that random weights soon finish one."""

    room: Literal["hall", "attic"]
    on: bool


TOOL = openai.pydantic_function_tool(Switch)
FLAT_TOOL = {"type": "function", **TOOL["function"]}
ONE_CALL = {"model": MODEL, "tool_choice": "required", "parallel_tool_calls": False}


@pytest.fixture(scope="module")
def call(omni):
    (call,) = omni.generate(ASKED, tools=[TOOL], tool_choice="required", parallel_tool_calls=False).tool_calls
    return call


def next_turn(omni, call):
    """The reply to the call's result."""
    function = {"name": call.name, "arguments": call.arguments}
    called = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}
    result = {"role": "tool", "tool_call_id": "a", "content": "Done."}
    return omni.generate([*ASKED, called, result], tools=[TOOL], max_new_tokens=4)


def test_a_call_makes_the_round_trip_in_chat(client, omni, call):
    whole = client.chat.completions.parse(messages=ASKED, tools=[TOOL], **ONE_CALL)
    with client.chat.completions.stream(messages=ASKED, tools=[TOOL], **ONE_CALL) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.get_final_completion()
    ChatCompletion.model_validate(whole.to_dict(), strict=True)
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    assert whole.choices[0].message.content is None
    expected = next_turn(omni, call)
    for choice in (whole.choices[0], streamed.choices[0]):
        (made,) = choice.message.tool_calls
        assert (choice.finish_reason, made.function.name, made.id.count("call_")) == (
            "tool_calls",
            "Switch",
            1,
        )
        assert made.function.parsed_arguments == Switch.model_validate_json(call.arguments)
        messages = [*ASKED, choice.message, {"role": "tool", "tool_call_id": made.id, "content": "Done."}]
        more = client.chat.completions.create(model=MODEL, messages=messages, tools=[TOOL], max_tokens=4)
        assert more.choices[0].message.content == expected.text
        assert more.usage.prompt_tokens == expected.usage.prompt_tokens


@pytest.mark.slow
def test_a_call_makes_the_round_trip_in_responses(client, http, omni, call):
    with client.responses.stream(input=ASKED, tools=[TOOL], **ONE_CALL) as stream:
        (made,) = stream.get_final_response().output
    assert made.parsed_arguments == Switch.model_validate_json(call.arguments)
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "Done."}
    more = client.responses.create(
        model=MODEL, input=[*ASKED, made, result], tools=[FLAT_TOOL], max_output_tokens=4
    )
    expected = next_turn(omni, call)
    assert (more.output_text, more.usage.input_tokens) == (expected.text, expected.usage.prompt_tokens)

    named = {"tool_choice": {"type": "function", "name": "Switch"}}
    body = ONE_CALL | named | {"input": ASKED, "tools": [FLAT_TOOL]}
    _, _, added, *deltas, done, item_done, completed = checked_events(
        http.post("/v1/responses", json=body | {"stream": True}).text
    )
    assert (added.item.name, added.item.arguments, added.item.status) == ("Switch", "", "in_progress")
    assert "".join(event.delta for event in deltas) == done.arguments == call.arguments
    assert (completed.type, completed.response.output) == ("response.completed", [item_done.item])
    assert (
        checked_response(http.post("/v1/responses", json=body).json()).output[0].arguments == call.arguments
    )


@pytest.mark.slow
def test_parse_on_both_routes(client, omni):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": TOOL["function"]["parameters"]}}
    expected = Switch.model_validate_json(omni.generate(ASKED, response_format=schema).text)
    completion = client.chat.completions.parse(model=MODEL, messages=ASKED, response_format=Switch)
    raw = client.responses.with_raw_response.parse(model=MODEL, input=ASKED, text_format=Switch)
    assert completion.choices[0].message.parsed == raw.parse().output_parsed == expected
    assert checked_response(json.loads(raw.text)).text.format.name == "Switch"


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "duck"}}}},
            "text.format",
        ),
        ({"tools": [FLAT_TOOL | {"name": "two words"}]}, "tools"),
        ({"tools": [FLAT_TOOL], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
    ],
)
def test_the_engines_refusals_name_the_responses_field(http, fields, said):
    response = http.post("/v1/responses", json={"input": "Hi", "stream": True, **fields})
    error = response.json()["error"]
    assert response.status_code == 400 and said in error["message"] and said.startswith(error["param"])
    assert "response_format" not in response.text
