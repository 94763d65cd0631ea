"""What a full history keeps."""

import pytest

from support.realtime import ENDLESS, PUSH_TO_TALK, TEXT, of_type, realtime_call, roles

DELETED = "conversation.item.deleted"


def fill(call, turns):
    """Adds turns of 60 tokens. Returns their ids, and how many turns each one pushed out."""
    written, drops = [], []
    for number in range(turns):
        written.append(call.write(f"{number:~<55}")["id"])
        drops.append(len(of_type(call.sync(), DELETED)))
    return written, drops


def test_a_system_item_stays_wherever_it_stands(server, seen):
    with realtime_call(server, **TEXT) as call:
        call.write("Hello")
        rules = [call.write("Never give refunds.", "system")]
        fill(call, 3)
        rules.append(call.write("The caller is verified.", "system"))
        fill(call, 20)
        assert [call.retrieve(each["id"]) for each in rules] == rules
        call.respond()
    assert [each["content"][0]["text"] for each in seen[-1][:2]] == [
        each["content"][0]["text"] for each in rules
    ]
    assert set(roles(seen[-1][2:])) == {"user"}


def test_what_does_not_fit_beside_the_system_items_is_refused_and_drops_nothing(server):
    with realtime_call(server, **TEXT) as call:
        call.write("~" * 400, "system")
        call.write("Hello")
        item = {"type": "message", "role": "system", "content": [{"type": "input_text", "text": "~" * 400}]}
        assert "system items" in call.refusal("conversation.item.create", item=item)["message"]
        assert (
            call.refusal("session.update", session={"instructions": "~" * 400})["code"]
            == "context_length_exceeded"
        )
    assert not of_type(call.log, DELETED)


@pytest.mark.parametrize(
    ("truncation", "most", "kept"),
    [
        ("auto", 12, 6),
        ({"type": "retention_ratio", "retention_ratio": 0.8}, 12, 10),
        ({"type": "retention_ratio", "retention_ratio": 0}, 12, 1),
        ({"type": "retention_ratio", "retention_ratio": 1, "token_limits": {"post_instructions": 240}}, 4, 4),
    ],
)
def test_truncation_says_when_a_history_is_full_and_how_much_stays(server, truncation, most, kept):
    with realtime_call(server, truncation=truncation, instructions="Be brief.", **TEXT) as call:
        _, drops = fill(call, most + 1)
    assert drops == [0] * most + [most + 1 - kept]


def test_without_truncation_a_full_history_refuses_more(server):
    with realtime_call(server, truncation="disabled", instructions="Be brief.", **TEXT) as call:
        fill(call, 12)
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "~" * 55}]}
        assert "may not be truncated" in call.refusal("conversation.item.create", item=item)["message"]
        assert call.respond()[-1]["response"]["status"] == "incomplete"
    assert not of_type(call.log, DELETED)


def test_naming_an_item_that_was_just_dropped_is_no_error(server):
    with realtime_call(server, **TEXT) as call:
        said = call.add({"role": "assistant", "content": [{"type": "output_audio", "transcript": "Hi"}]})[
            "id"
        ]
        fill(call, 13)
        assert said == of_type(call.log, DELETED)[0]["item_id"]
        call.send("conversation.item.truncate", item_id=said, content_index=0, audio_end_ms=500)
        assert call.receive()["type"] == "conversation.item.truncated"
        call.write("After it", previous_item_id=said)
        assert call.log[-1]["previous_item_id"] is None
        call.send("conversation.item.delete", item_id=said)
        assert call.receive()["type"] == DELETED
        assert call.refusal("conversation.item.delete", item_id=said)["code"] == "item_delete_invalid_item_id"


def test_new_items_do_not_push_out_the_reply_that_is_being_spoken(server):
    with realtime_call(server, audio=PUSH_TO_TALK, **ENDLESS | {"max_output_tokens": 60}) as call:
        question = call.write("Hello")["id"]
        call.send("response.create")
        call.until("response.output_audio.delta")
        call.write("~" * 400)
        call.write("~" * 400)
        call.sync()
    reply = of_type(call.log, "response.output_item.added")[0]["item"]["id"]
    dropped = [each["item_id"] for each in of_type(call.log, DELETED)]
    assert question in dropped and reply not in dropped and not of_type(call.log, "response.done")
