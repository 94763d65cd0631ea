"""Function calls in a session."""

import json
import re

import pytest

from support.realtime import PUSH_TO_TALK, of_type, realtime_call, silence, sound_of, spoken, text_of
from support.scripting import preferring, tool_call
from support.spying import graph_calls, is_idle, wait_until

PORT = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cork"]}}, "required": ["port"]}
TIDE = {"type": "function", "name": "tide", "parameters": PORT}
FORCED = {"tool_choice": {"type": "function", "name": "tide"}, "max_output_tokens": 80}
BREST, CORK = (tool_call("tide", {"port": port}) for port in ("Brest", "Cork"))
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


def respond_with(server, call, reply):
    """Has the model write `reply`, and checks that each event names the item at its index."""
    with preferring(server.service.omni, reply):
        events = call.respond(max_output_tokens=160)
    output = events[-1]["response"]["output"]
    assert all(output[each["output_index"]]["id"] == each["item_id"] for each in events if "item_id" in each)
    return events, output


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


def test_text_before_a_call_is_an_item_of_its_own(server, seen):
    with realtime_call(server, tools=[TIDE], **TEXT) as call:
        events, (message, called) = respond_with(server, call, f"I will look.\n{CORK}")
        call.respond(tool_choice="none")
    assert (message["content"][0]["text"], called["type"]) == ("I will look.", "function_call")
    assert [each["previous_item_id"] for each in of_type(events, "conversation.item.added")] == [
        None,
        message["id"],
    ]
    (replayed,) = seen[-1]
    assert replayed["tool_calls"][0]["function"]["arguments"] == called["arguments"]


@pytest.mark.slow
def test_speech_before_a_call_is_that_of_the_words_alone(server, seen):
    with realtime_call(server, tools=[TIDE], audio=PUSH_TO_TALK, max_speech_tokens=61) as call:
        call.write("When?")
        alone, (said,) = respond_with(server, call, "I will look.")
        call.send("conversation.item.delete", item_id=said["id"])
        call.sync()
        events, (message, called) = respond_with(server, call, f"I will look.\n{CORK}")
        call.add({"type": "function_call_output", "call_id": called["call_id"], "output": "6:15"})
        call.respond(tool_choice="none", output_modalities=["text"])
    assert sound_of(events) == sound_of(alone) != b""
    assert text_of(events) == message["content"][0]["transcript"] == "I will look."
    assert (called["status"], json.loads(called["arguments"])) == ("completed", {"port": "Cork"})
    closed = [each["item"] for each in of_type(events, "response.output_item.done")]
    assert closed == [called, message]  # the call does not wait for the speech
    _, replayed, result = seen[-1]
    assert replayed["content"][0]["text"] == "I will look."
    assert [each["id"] for each in replayed["tool_calls"]] == [result["tool_call_id"]] == [called["call_id"]]


@pytest.mark.slow
def test_two_calls_are_two_items_whose_results_may_come_in_any_order(server, seen):
    with realtime_call(server, tools=[TIDE], audio=PUSH_TO_TALK) as call:
        call.write("When?")
        events, calls = respond_with(server, call, f"{BREST}\n{CORK}")
        for each, time in zip(reversed(calls), ("9:40", "6:15"), strict=True):
            call.add({"type": "function_call_output", "call_id": each["call_id"], "output": time})
        call.respond(tool_choice="none", output_modalities=["text"])
    assert (events[-1]["response"]["status"], sound_of(events)) == ("completed", b"")
    assert [json.loads(each["arguments"])["port"] for each in calls] == ["Brest", "Cork"]
    for item, done in zip(calls, of_type(events, DONE), strict=True):
        deltas = [each["delta"] for each in of_type(events, DELTA) if each["call_id"] == item["call_id"]]
        assert "".join(deltas) == done["arguments"] == item["arguments"]
    # The prompt has no ids, so only its order tells the model which result answers which call.
    prompts = server.service.omni.engine.model.prompts
    prompt = prompts.tokenizer.decode(prompts.build(seen[-1]).token_ids)
    assert re.findall("Brest|Cork|6:15|9:40", prompt) == ["Brest", "Cork", "6:15", "9:40"]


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
