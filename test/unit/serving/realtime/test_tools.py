"""Function calls in a session."""

import json
import re
import threading
from contextlib import contextmanager
from itertools import takewhile
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.components.calls import Until
from qwen25_omni_neuron.serving.realtime.items import CallItem, MessageItem, Part, ResultItem
from qwen25_omni_neuron.serving.realtime.messages import as_messages
from qwen25_omni_neuron.serving.realtime.settings import SessionConfig
from support.realtime import (
    PUSH_TO_TALK,
    TEXT,
    held_reply,
    of_type,
    realtime_call,
    roles,
    silence,
    sound_of,
    spoken,
    text_of,
)
from support.scripting import preferring, tool_call
from support.spying import graph_calls, is_idle, wait_until

PORT = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cork"]}}, "required": ["port"]}
TIDE = {"type": "function", "name": "tide", "parameters": PORT}
FORCED = {"tool_choice": {"type": "function", "name": "tide"}, "max_output_tokens": 80}
BREST, CORK = (tool_call("tide", {"port": port}) for port in ("Brest", "Cork"))
DELTA, DONE = (f"response.function_call_arguments.{change}" for change in ("delta", "done"))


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
        call.respond()
    assert roles(seen[-1]) == ["user", "assistant", "tool"]


@pytest.mark.parametrize("length", [900, 600_000])
def test_a_result_that_is_too_long_is_shortened_and_both_sides_are_told(server, seen, length):
    output = "".join(f"{number:09} " for number in range(length // 10))
    with realtime_call(server, **TEXT) as call:
        call.write("When?")
        _, result = add_exchange(call, "a", output)
        (warning,) = call.log[-1]["warnings"]
        used = call.respond()[-1]["response"]["usage"]["input_tokens"]
        call.write("And tomorrow?")
        call.respond()
    kept, note = result["output"].split("\n")
    assert output.startswith(kept) and len(kept) > 200 and 400 < used < 550
    assert f"{len(kept)} of {length:,} characters" in note and f"{len(kept)} of {length:,}" in warning
    assert seen[0][-1]["content"] == seen[1][2]["content"] == result["output"]


def test_results_that_are_too_long_together_share_the_room(server, seen):
    with realtime_call(server, **TEXT) as call:
        call.write("When?")
        for name in "abc":
            call.add({"type": "function_call", "call_id": name, "name": "f", "arguments": "{}"})
        for name, output in zip("abc", ("6:15", "7" * 400, "8" * 400), strict=True):
            call.add({"type": "function_call_output", "call_id": name, "output": output})
        warnings = call.log[-1]["warnings"]
        call.respond()
    short, one, other = (each["content"] for each in seen[-1][2:])
    assert short == "6:15" and one.replace("7" * 9, "") != one and len(one) == len(other) < 400
    assert [each.split()[3] for each in warnings] == ["b", "c"]


def shown(server, messages):
    """The calls and results in the order of the prompt, and its warnings."""
    prompts = server.service.omni.engine.model.prompts
    prompt = prompts.build(messages)
    return re.findall(
        "tide|wind|6:15|gale|Hurry", prompts.tokenizer.decode(prompt.token_ids)
    ), prompt.warnings


def test_a_late_result_comes_with_its_own_call(server, seen):
    with realtime_call(server, **TEXT) as call:
        for name in ("tide", "wind"):
            call.add({"type": "function_call", "call_id": name, "name": name, "arguments": "{}"})
        call.add({"type": "function_call_output", "call_id": "wind", "output": "gale"})
        call.write("Hurry")
        call.respond()
        call.add({"type": "function_call_output", "call_id": "tide", "output": "6:15"})
        call.respond()
    assert shown(server, seen[0]) == (["tide", "wind", "gale", "Hurry"], ())
    assert shown(server, seen[1]) == (["wind", "gale", "Hurry", "tide", "6:15"], ())


def test_a_result_is_taken_after_its_call_was_dropped(server, seen):
    with realtime_call(server, **TEXT) as call:
        asked = call.add({"type": "function_call", "call_id": "a", "name": "tide", "arguments": "{}"})
        for _ in range(3):
            call.write("~" * 300)
        call.add({"type": "function_call_output", "call_id": "a", "output": "6:15"})
        call.respond()
    assert of_type(call.log, "conversation.item.deleted")[0]["item_id"] == asked["id"]
    assert shown(server, seen[-1]) == (["tide", "6:15"], ())


@given(st.lists(st.sampled_from(["user", "assistant", "call", 0, 1, 2]), max_size=12))
def test_results_always_follow_exactly_their_calls(steps):
    items, calls, waiting = [], {}, []
    for step in steps:
        if step == "call":
            waiting.append(name := f"c{len(calls)}")
            items.append(calls.setdefault(name, CallItem(call_id=name, name="f")))
        elif isinstance(step, str):
            items.append(MessageItem(step, [Part("input_text", "Hi")]))
        elif step < len(waiting):
            items.append(ResultItem(call_id=waiting.pop(step), text="", length=0))
    messages = as_messages(items, calls, SessionConfig())
    called = [[call["id"] for call in each.get("tool_calls", ())] for each in messages]
    assert sorted(name for names in called for name in names) == sorted(calls)
    for index, names in enumerate(called):
        results = [
            each["tool_call_id"] for each in takewhile(lambda m: m["role"] == "tool", messages[index + 1 :])
        ]
        if messages[index]["role"] != "tool":
            assert set(results) == set(names) - set(waiting) in (set(), set(names))


@contextmanager
def speaking_before_a_call(server, call):
    """Starts a reply that has made its call, and whose speech cannot end before the block does."""
    released, runner = threading.Event(), server.service.omni.engine.model.runner("vocoder")

    def held(*arguments, finish=runner.finish):
        yield Until(released.is_set)
        return (yield from finish(*arguments))

    with patch.object(runner, "finish", held):
        try:
            with preferring(server.service.omni, f"I will look.\n{CORK}"):
                call.send("response.create", response={"max_output_tokens": 160})
                yield call.until(DONE)[-1]["call_id"]
        finally:
            released.set()


def test_a_call_that_is_answered_at_once_gets_its_reply_after_the_speech(server, seen):
    with realtime_call(server, tools=[TIDE], audio=PUSH_TO_TALK) as call:
        with speaking_before_a_call(server, call) as call_id:
            call.send(
                "conversation.item.create",
                item={"type": "function_call_output", "call_id": call_id, "output": "6:15"},
            )
            call.send("response.create", response={"tool_choice": "none", "metadata": {"mine": "1"}})
            assert call.refusal("response.create")["code"] == "conversation_already_has_active_response"
        assert not of_type(call.until("response.done"), "response.created")
        answer = call.until("response.done")
    assert answer[0]["response"]["metadata"] == {"mine": "1"} and sound_of(answer)
    assert roles(seen[-1]) == ["assistant", "tool"]


def test_a_result_that_comes_during_another_reply_is_answered_after_it(server, seen):
    with realtime_call(server, **TEXT) as call:
        call.add({"type": "function_call", "call_id": "a", "name": "tide", "arguments": "{}"})
        with held_reply(server, call):
            call.add({"type": "function_call_output", "call_id": "a", "output": "6:15"})
            call.send("response.create")
            call.sync()
        for _ in range(2):
            call.until("response.done")
    assert list(map(roles, seen)) == [["assistant", "user"], ["user", "assistant", "tool"]]


def test_speech_also_cancels_the_reply_that_waits(server, seen):
    with realtime_call(server, tools=[TIDE]) as call, speaking_before_a_call(server, call):
        call.send("response.create")
        call.play(spoken("Never mind."))
        ends = [
            each["response"]["status_details"]["reason"] for each in of_type(call.sync(), "response.done")
        ]
    assert (
        ends == ["turn_detected"] * 2 and len(of_type(call.log, "response.created")) == 2 and len(seen) == 1
    )
