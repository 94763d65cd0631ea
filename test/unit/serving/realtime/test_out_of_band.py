"""Responses with their own input, and those that stay out of the conversation."""

from support.realtime import ENDLESS, TEXT, of_type, realtime_call, spoken, text_of
from support.spying import held_engine

ASIDE = {"conversation": "none", "output_modalities": ["text"], "max_output_tokens": 5}


def texts(messages):
    return [message["content"][0]["text"] for message in messages]


def message(text):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


def test_an_out_of_band_response_reads_the_conversation_and_leaves_it_alone(server, seen):
    with realtime_call(server, **TEXT) as call:
        call.write("My order is late.")
        events = call.respond(instructions="Name the topic.", metadata={"for": "routing"}, **ASIDE)
        call.respond()
    response = events[-1]["response"]
    assert (response["conversation_id"], response["metadata"]) == (None, {"for": "routing"})
    assert response["output"][0]["content"][0]["text"] == text_of(events) != ""
    assert not [event for event in events if event["type"].startswith("conversation.")]
    assert list(map(texts, seen)) == [["My order is late.", "Name the topic."], ["My order is late."]]


def test_input_replaces_the_conversation_and_may_name_its_items(server, seen):
    with realtime_call(server, instructions="Be brief.", **TEXT) as call:
        first, _ = call.write("One"), call.write("Two")
        said = text_of(call.respond(input=[message("Zero"), {"type": "item_reference", "id": first["id"]}]))
        call.respond(input=[], **ASIDE)
        call.respond()
    assert list(map(texts, seen)) == [
        ["Be brief.", "Zero", "One"],
        ["Be brief."],
        ["Be brief.", "One", "Two", said],
    ]


def test_it_runs_beside_the_spoken_reply_and_neither_stops_the_other(server):
    with realtime_call(server, **ENDLESS) as call:
        call.send("response.create")
        speaking = call.until("response.created")[-1]["response"]["id"]
        done = call.respond(**ASIDE)[-1]["response"]
        assert done["id"] != speaking and done["status"] == "incomplete"
        with held_engine(server.service):
            call.send("response.create", response=ASIDE)
            aside = call.until("response.created")[-1]["response"]["id"]
            call.play(spoken("Stop there."))
            assert [each["response"]["id"] for each in of_type(call.sync(), "response.done")] == [speaking]
            assert call.refusal("response.cancel")["code"] == "response_cancel_not_active"
            call.send("response.cancel", response_id=aside)
            assert call.until("response.done")[-1]["response"]["id"] == aside


def test_only_a_few_run_at_once(server):
    with realtime_call(server, **TEXT) as call:
        with held_engine(server.service):
            for _ in range(4):
                call.send("response.create", response=ASIDE)
            assert "4 out-of-band" in call.refusal("response.create", response=ASIDE)["message"]
        for _ in range(4):
            call.until("response.done")
        assert text_of(call.respond(**ASIDE))


def test_it_drops_no_turn_and_says_what_it_did_not_read(server, seen):
    with realtime_call(server, **TEXT) as call:
        for text in ("~" * 400, "#" * 200, "Hello"):
            call.write(text)
        (warning,) = call.respond(instructions="^" * 400, **ASIDE)[-1]["warnings"]
        call.respond()
    assert "oldest 1 item" in warning
    assert list(map(texts, seen)) == [["#" * 200, "Hello", "^" * 400], ["~" * 400, "#" * 200, "Hello"]]
