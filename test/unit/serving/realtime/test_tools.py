"""Function calls in a session."""

import json
from contextlib import asynccontextmanager

import pytest

from qwen25_omni_neuron.engine.outputs import TextDelta
from support.realtime import PUSH_TO_TALK, of_type, realtime_call, silence, sound_of, spoken, text_of
from support.spying import graph_calls, is_idle, wait_until

PORT = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cork"]}}, "required": ["port"]}
TIDE = {"type": "function", "name": "tide", "parameters": PORT}
FORCED = {"tool_choice": {"type": "function", "name": "tide"}, "max_output_tokens": 80}
TEXT = {"output_modalities": ["text"], "audio": PUSH_TO_TALK}
DELTA, DONE = (f"response.function_call_arguments.{change}" for change in ("delta", "done"))


@pytest.fixture
def seen(server, monkeypatch):
    """The messages of each request that reaches the engine."""
    requests, stream = [], server.service.stream

    def noting(messages, *arguments, **options):
        requests.append(messages)
        return stream(messages, *arguments, **options)

    monkeypatch.setattr(server.service, "stream", noting)
    return requests


def roles(messages):
    return [message["role"] for message in messages]


def add_exchange(call, call_id, output):
    asked = call.add({"type": "function_call", "call_id": call_id, "name": "tide", "arguments": "{}"})
    return asked, call.add({"type": "function_call_output", "call_id": call_id, "output": output})


def test_a_call_is_streamed_unspoken_and_its_result_gets_a_spoken_reply(server, seen):
    with realtime_call(server, audio=PUSH_TO_TALK) as call:
        assert call.update(tools=[TIDE])["tools"] == [TIDE]
        call.write("When?")
        events = call.respond(**FORCED)
        response = events[-1]["response"]
        (item,) = response["output"]
        assert call.retrieve(item["id"]) == item
        result = call.add({"type": "function_call_output", "call_id": item["call_id"], "output": "6:15"})
        assert call.retrieve(result["id"])["output"] == "6:15"
        answer = call.respond(tool_choice="none")

    assert list(dict.fromkeys(event["type"] for event in events)) == [
        "response.created",
        "response.output_item.added",
        "conversation.item.added",
        DELTA,
        DONE,
        "conversation.item.done",
        "response.output_item.done",
        "response.done",
    ]
    assert (response["status"], item["status"], item["name"]) == ("completed", "completed", "tide")
    assert json.loads(item["arguments"])["port"] in ("Brest", "Cork")
    (done,) = of_type(events, DONE)
    assert "".join(each["delta"] for each in of_type(events, DELTA)) == done["arguments"] == item["arguments"]
    assert (done["call_id"], done["item_id"]) == (item["call_id"], item["id"])
    assert roles(seen[-1]) == ["user", "assistant", "tool"]
    assert sound_of(answer)
    assert text_of(answer)
    cached = answer[-1]["response"]["usage"]["input_token_details"]["cached_tokens"]
    assert cached >= response["usage"]["input_tokens"]


def test_a_call_that_is_cut_short_is_not_done_and_is_forgotten(server, seen):
    with realtime_call(server, tools=[TIDE], **TEXT) as call:
        call.write("When?")
        whole = call.respond(**FORCED)[-1]["response"]
        call.send("conversation.item.delete", item_id=whole["output"][0]["id"])
        events = call.respond(**FORCED | {"max_output_tokens": whole["usage"]["output_tokens"] - 7})
        call.respond(tool_choice="none")
    response = events[-1]["response"]
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
    assert not of_type(events, DONE)
    assert roles(seen[-1]) == ["user"]


def test_text_before_a_call_is_an_item_of_its_own(server, seen, monkeypatch):
    stream = server.service.stream

    async def after_text(events):  # a random stand-in never goes from text to a call by itself
        yield TextDelta("I will look.")
        async for event in events:
            yield event

    @asynccontextmanager
    async def talking(*arguments, **options):
        async with stream(*arguments, **options) as events:
            yield after_text(events)

    monkeypatch.setattr(server.service, "stream", talking)
    with realtime_call(server, tools=[TIDE], **TEXT) as call:
        events = call.respond(**FORCED)
        call.respond(tool_choice="none")
    message, called = output = events[-1]["response"]["output"]
    assert (message["content"][0]["text"], called["type"]) == ("I will look.", "function_call")
    assert all(output[each["output_index"]]["id"] == each["item_id"] for each in events if "item_id" in each)
    assert [each["previous_item_id"] for each in of_type(events, "conversation.item.added")] == [
        None,
        message["id"],
    ]
    (replayed,) = seen[-1]
    assert replayed["tool_calls"][0]["function"]["arguments"] == called["arguments"]


def test_an_early_reply_holds_its_call_until_the_turn_ends(server):
    omni = server.service.omni
    with realtime_call(server, tool_choice=FORCED["tool_choice"], max_output_tokens=80) as call:
        call.update(tools=[TIDE])
        with graph_calls(omni, "thinker") as steps:
            call.play(spoken("When is high water?"), silence(0.35))
            wait_until(lambda: steps and is_idle(omni))
        assert [event["type"] for event in call.sync()] == ["input_audio_buffer.speech_started"]
        call.play(silence(0.4))
        assert len(of_type(call.until("response.done"), DONE)) == 1


def test_calls_join_their_message_and_a_result_goes_with_its_deleted_call(server, seen):
    with realtime_call(server, **TEXT) as call:
        call.write("When?")
        call.write("I will look.", "assistant")
        first, _ = add_exchange(call, "a", "6:15")
        add_exchange(call, "b", "9:40")
        call.send("conversation.item.delete", item_id=first["id"])
        call.respond()
    _, said, result = seen[-1]
    assert (said["content"][0]["text"], [each["id"] for each in said["tool_calls"]]) == (
        "I will look.",
        ["b"],
    )
    assert result["content"] == "9:40"


def test_a_full_history_keeps_the_newest_result_with_its_call_and_question(server, seen):
    with realtime_call(server, **TEXT) as call:
        old = [call.write("First?"), *add_exchange(call, "a", "7" * 200)]
        call.write("Second?")
        add_exchange(call, "b", "7" * 500)
        assert [each["item_id"] for each in call.sync()] == [item["id"] for item in old]
        call.send(
            "conversation.item.create",
            item={"type": "function_call_output", "call_id": "b", "output": "7" * 500},
        )
        assert call.receive()["error"]["code"] == "context_length_exceeded"
        call.respond()
    assert roles(seen[-1]) == ["user", "assistant", "tool"]
