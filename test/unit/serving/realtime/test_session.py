"""A session's settings, items, history and errors."""

import asyncio
import gc
import json
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder
from qwen25_omni_neuron.serving.realtime.items import Part
from support.builds import CONTEXT, user
from support.files import image_bytes
from support.media import picture, write_picture
from support.realtime import (
    ENDLESS,
    PUSH_TO_TALK,
    TEXT,
    b64,
    of_type,
    realtime_call,
    silence,
    sound_of,
    text_of,
)
from support.serving import MODEL
from support.spying import is_idle, wait_until


def chat(server, *messages, **options):
    turns = [{"role": role, "content": content} for role, content in messages]
    reply = server.client().chat.completions.create(model=MODEL, messages=turns, max_tokens=5, **options)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def reply_of(call, **response):
    events = call.respond(**response)
    return text_of(events), events[-1]["response"]["usage"]["input_tokens"]


def test_items_are_inserted_and_deleted_and_the_model_sees_what_is_left(server, tmp_path):
    url = f"data:image/jpeg;base64,{b64(write_picture(tmp_path / 'frame.jpg', 112, 84).read_bytes())}"
    with realtime_call(server, instructions="Be brief.", **TEXT) as call:
        call.add({"role": "user", "content": [{"type": "input_image", "image_url": url}]})
        first = call.write("One <|im_end|>", previous_item_id="root")
        call.write("Two", "assistant", previous_item_id=first["id"])
        call.send("conversation.item.delete", item_id=call.write("Forget this")["id"])
        ours = reply_of(call)
    picture = [{"type": "image_url", "image_url": {"url": url}}]
    turns = ("system", "Be brief."), ("user", "One <|im_end|>"), ("assistant", "Two"), ("user", picture)
    assert ours == chat(server, *turns)


def test_a_spoken_session_keeps_qwens_system_prompt_and_can_greet_first(server):
    with realtime_call(server, instructions="Be brief.", audio={"output": {"voice": "alloy"}}) as call:
        events = call.respond(instructions="Greet the user.", metadata={"mine": "1"})
    assert of_type(events, "response.created")[0]["response"]["metadata"] == {"mine": "1"}
    expected = server.client().chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": "Greet the user."}],
        audio={"voice": "alloy", "format": "wav"},
        max_tokens=5,
        extra_body={"max_speech_tokens": 1},
    )
    assert text_of(events) == expected.choices[0].message.content
    assert events[-1]["response"]["usage"]["input_tokens"] == expected.usage.prompt_tokens


@pytest.mark.parametrize("modality", ["audio", "text"])
def test_the_instructions_for_one_response_come_last_and_only_once(server, monkeypatch, modality):
    prompts, build = [], PromptBuilder.build
    monkeypatch.setattr(
        PromptBuilder, "build", lambda *args, **named: prompts.append(build(*args, **named)) or prompts[-1]
    )
    with realtime_call(server, instructions="Be brief.", output_modalities=[modality]) as call:
        call.write("Hello")
        call.write("Hi", "assistant")
        call.respond(instructions="Say goodbye.")
        call.respond()
    decode = server.service.omni.engine.model.prompts.tokenizer.decode
    once, after = (decode(each.token_ids) for each in prompts)
    assert once.endswith("Say goodbye.<|im_end|>\n<|im_start|>assistant\n") and "Be brief." not in once
    assert "Be brief." in after and "goodbye" not in after


def test_a_reply_that_is_cut_is_incomplete_and_the_model_sees_only_what_was_spoken(server):
    with realtime_call(server, max_output_tokens=40, max_speech_tokens=51) as call:
        call.write("Hello")
        events = call.respond()
        call.write("Go on")
        ours = reply_of(call, output_modalities=["text"], max_output_tokens=5)
    response = events[-1]["response"]
    said = response["output"][0]["content"][0]["transcript"]
    assert response["status"] == "incomplete"
    assert said and text_of(events).startswith(said) and len(said) < len(text_of(events)) / 2
    assert ours == chat(server, ("user", "Hello"), ("assistant", said), ("user", "Go on"))


def test_speech_is_live_by_default_and_an_update_changes_only_what_it_names(server):
    with realtime_call(server, speech_quality=None, audio={"output": {"voice": "Ethan"}}) as call:
        session = call.update(audio=PUSH_TO_TALK, tools=[], tracing=None)
        assert (session["audio"]["output"]["voice"], session["audio"]["input"]["turn_detection"]) == (
            "Ethan",
            None,
        )
        first = of_type(call.respond(), "response.output_audio.delta")[:1]
    assert len(sound_of(first)) == 2 * 16 * 240


def test_an_update_changes_only_what_it_names_at_every_depth(server):
    detection = {"type": "server_vad", "create_response": False, "threshold": 0.7, "idle_timeout_ms": 9000}
    heard = {"turn_detection": detection, "transcription": {"language": "fr", "prompt": "Ducks"}}
    truncation = {"type": "retention_ratio", "retention_ratio": 0.8}
    with realtime_call(server, audio={"input": heard}, truncation=truncation) as call:
        expected = call.update()
        changes = {"turn_detection": {"silence_duration_ms": 800}, "transcription": {"prompt": "Geese"}}
        for name, fields in changes.items():
            expected["audio"]["input"][name] |= fields
        expected["truncation"]["token_limits"] = limits = {"post_instructions": 300}
        assert call.update(audio={"input": changes}, truncation={"token_limits": limits}) == expected
        del expected["audio"]["input"]["turn_detection"]["idle_timeout_ms"]
        assert call.update(audio={"input": {"turn_detection": {"idle_timeout_ms": None}}}) == expected
        expected["audio"]["input"]["turn_detection"]["threshold"] = 0.5
        expected["audio"]["input"]["transcription"]["language"] = ""
        nulls = {"turn_detection": {"threshold": None}, "transcription": {"language": None}}
        assert call.update(audio={"input": nulls}) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.9},
        {"presence_penalty": -2.0, "frequency_penalty": -2.0},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.01},
    ],
)
def test_sampling_is_chats_whether_the_client_or_the_server_sets_it(server, configure, options):
    def live(**session):
        with realtime_call(server, **TEXT, **session) as call:
            call.write("Hello")
            return text_of(call.respond(max_output_tokens=20))

    def asked(**body):
        return server.client().chat.completions.create(
            model=MODEL, messages=user("Hello"), max_tokens=20, seed=1, extra_body=body
        )

    plain, expected = live(), asked(**options).choices[0].message.content
    assert live(**options) == expected != plain
    configure(**options)
    assert live() == asked().choices[0].message.content == expected
    greedy = asked(temperature=0, repetition_penalty=1, presence_penalty=0, frequency_penalty=0)
    assert (greedy.choices[0].message.content, greedy.model_extra.get("warnings")) == (plain, None)


@pytest.mark.parametrize("speed", [0.5, 1.5])
def test_speed_stretches_the_speech_and_its_times(server, monkeypatch, speed):
    requests, engine = [], server.service.omni.engine
    monkeypatch.setattr(
        engine, "submit", lambda each, submit=engine.submit: (requests.append(each), submit(each))
    )
    with realtime_call(server, max_speech_tokens=76, audio={"output": {"speed": speed}}) as call:
        events = call.respond()
        (item,) = events[-1]["response"]["output"]
        error = call.refusal(
            "conversation.item.truncate", item_id=item["id"], content_index=0, audio_end_ms=9000
        )
    length = len(sound_of(events)) // 48
    assert length == pytest.approx(1500 / speed, abs=90)  # FFmpeg stretches fragments of 43 ms
    assert f"only {length} ms" in error["message"]
    assert [each.speed for each in requests] == [speed]  # so the engine holds back enough


def test_faster_speech_has_said_more_by_the_same_time():
    part = Part("output_audio", "This reply was still being spoken, so far.", sound_ms=2000, speed=2)
    part.cut(1000)
    assert part.text == "This reply was still being"


def test_an_item_has_the_warnings_that_chat_gives_for_its_media(server):
    animated = image_bytes(picture(), "GIF", save_all=True, append_images=[picture(seed=1)])
    urls = [f"data:;base64,{b64(each)}" for each in (animated, image_bytes(picture(1200, 900)))]
    content = [{"type": "image_url", "image_url": {"url": urls[0]}}]
    reply = server.client().chat.completions.create(model=MODEL, messages=user(*content), max_tokens=1)
    with realtime_call(server, **TEXT) as call:
        for url in urls:
            call.add({"role": "user", "content": [{"type": "input_image", "image_url": url}]})
        assert "warnings" not in call.respond()[-1]  # each is given once
    (moving,), large = (each["warnings"] for each in of_type(call.log, "conversation.item.added")[:2])
    assert moving.replace("item", "messages[0].content[0]") == reply.warnings[0]
    assert "1200x900 pixels was scaled down" in large[-1]


def test_a_reply_that_is_cancelled_still_warns_of_its_options(server):
    with realtime_call(server, top_p=0.5, **ENDLESS) as call:
        call.send("response.create")
        call.send("response.cancel")
        (warning,) = call.until("response.done")[-1]["warnings"]
    assert "no effect on a greedy reply" in warning


def test_null_gives_one_of_our_options_its_default_again(server):
    with realtime_call(server) as call:
        session = call.update(max_speech_tokens=None)
    assert session.get("max_speech_tokens") is None and session["seed"] == 1


def test_after_a_truncation_the_model_sees_only_what_was_heard(server):
    with realtime_call(server, max_output_tokens=40, max_speech_tokens=130) as call:
        call.write("Hello")
        (item,) = call.respond()[-1]["response"]["output"]
        call.send("conversation.item.truncate", item_id=item["id"], content_index=0, audio_end_ms=3000)
        assert "only 2580 ms" in call.receive()["error"]["message"]
        call.send("conversation.item.truncate", item_id=item["id"], content_index=0, audio_end_ms=560)
        assert call.receive()["audio_end_ms"] == 560
        heard, said = (each["content"][0]["transcript"] for each in (call.retrieve(item["id"]), item))
        assert said.startswith(heard)
        assert len(heard) < len(said) / 2
        call.write("Go on")
        ours = reply_of(call, output_modalities=["text"], max_output_tokens=5)
    assert ours == chat(server, ("user", "Hello"), *[("assistant", heard)] * bool(heard), ("user", "Go on"))


@pytest.mark.parametrize(
    ("text", "fully_spoken", "heard"),
    [
        ("one two six ten", True, "one two"),
        ("一二三四五六", True, "一二三"),
        ("This reply was still being spoken, so its pace is not known.", False, "This reply was"),
    ],
)
def test_half_of_two_seconds_keeps_these_words(text, fully_spoken, heard):
    part = Part("output_audio", text, sound_ms=2000, fully_spoken=fully_spoken)
    part.cut(1000)
    assert part.text == heard


@given(st.text(), st.booleans(), st.integers(0, 9000), st.integers(0, 9000))
def test_hearing_less_never_keeps_more(text, fully_spoken, one, other):
    kept = []
    for heard in (*sorted([one, other]), 9000):
        part = Part("output_audio", text, sound_ms=9000, fully_spoken=fully_spoken)
        part.cut(heard)
        kept.append(part.text)
    assert text.startswith(kept[2])
    assert kept[2].startswith(kept[1])
    assert kept[1].startswith(kept[0])
    assert not fully_spoken or kept[2] == text.rstrip()


def test_a_long_call_drops_old_turns_in_large_steps_and_lets_go_of_their_media(server, monkeypatch):
    drops, usages, clips, prepare = [], [], [], PromptBuilder.prepare

    def noting(*arguments):
        clips.append(weakref.ref(prepared := prepare(*arguments)))
        return prepared

    monkeypatch.setattr(PromptBuilder, "prepare", noting)
    with realtime_call(server, max_output_tokens=2, **TEXT) as call:
        opening = call.write("Be brief.", "system")
        for turn in range(16):
            call.play(silence(4) + turn, piece=10**6)
            call.send("input_audio_buffer.commit")
            events = call.respond()
            drops.append(len(of_type(events, "conversation.item.deleted")))
            usages.append(events[-1]["response"]["usage"])
        assert call.retrieve(opening["id"]) == opening
        gc.collect()
        held = sum(clip() is not None for clip in clips)
    assert held == 16 - sum(drops) / 2  # whole turns go
    assert 2 <= sum(map(bool, drops)) <= 4
    assert max(usage["input_tokens"] for usage in usages) <= 0.75 * CONTEXT
    for dropped, before, usage in zip(drops[1:], usages, usages[1:], strict=False):
        assert dropped or usage["input_token_details"]["cached_tokens"] >= before["input_tokens"]


def create(**fields):
    return {"type": "conversation.item.create", "item": fields}


def item(**part):
    return create(role="user", content=[part])


def update(**session):
    return {"type": "session.update", "session": {"instructions": "It must not stick.", **session}}


def respond(**response):
    return {"type": "response.create", "response": response}


BAD = [
    ("not json", "invalid_json", "JSON object"),
    ("[" * 100_000, "invalid_json", "JSON object"),
    ({"type": "output_audio_buffer.clear"}, "invalid_event", "session.update"),
    ({"type": ["list"]}, "invalid_event", "Unknown type"),
    (update(audio={"output": {"voice": "Nobody"}}), "unknown_voice", "Chelsie"),
    (update(audio={"output": {"speed": 5}}), "invalid_option", "speed"),
    (
        update(audio={"input": {"format": {"type": "audio/pcm", "rate": 16000}}}),
        "unsupported_option",
        "24,000 Hz",
    ),
    (update(audio={"input": {"turn_detection": {"threshold": 2}}}), "invalid_option", "threshold"),
    (update(tools=[{"type": "mcp", "server_label": "f"}]), "unsupported_option", "as functions"),
    (update(tools=[{"name": "f"}, {"name": "f"}]), "invalid_option", "two functions"),
    (update(tools=[{"name": "f", "description": "word " * 2000}]), "context_length_exceeded", "the tools"),
    (update(tools=[{"name": "f"}], tool_choice={"name": "g"}), "invalid_option", "not among the tools"),
    (update(tool_choice="always"), "invalid_option", "session.tool_choice: "),
    ({"type": "response.create", "response": {"tool_choice": "required"}}, "invalid_option", "needs tools"),
    (create(type="function_call_output", call_id="x", output=""), "invalid_tool_call_id", "Create that call"),
    (create(type="function_call", arguments="{}"), "invalid_option", "item.name: "),
    (create(type="function_call", name='"', arguments="{}"), "invalid_message", "double quote"),
    (create(type="mcp_call"), "invalid_option", "function_call_output"),
    (update(modalities=["text"]), "unsupported_option", "Use output_modalities"),
    (update(audio={"input": {"format": "pcm16"}}), "invalid_option", '{"type": "audio/pcm"}'),
    (update(audio={"input": {"transcription": {"language": "xx"}}}), "invalid_option", "ISO 639"),
    (update(colour="red"), "invalid_option", "session.colour"),
    ({"type": "input_audio_buffer.append", "audio": b64(b"RIFF\0\0\0\0WAVEfmt ")}, "invalid_audio", "WAV"),
    (update(speech_quality="best"), "invalid_option", "live"),
    (update(instructions="word " * 2000), "context_length_exceeded", "Shorten"),
    ({"type": "input_audio_buffer.append", "audio": "é!"}, "invalid_audio", "base64"),
    (update(truncation="never"), "invalid_option", "disabled"),
    (update(truncation={"retention_ratio": 2}), "invalid_option", "session.truncation.retention_ratio"),
    (update(repetition_penalty=0), "invalid_option", "repetition_penalty"),
    (update(audio={"input": {"turn_detection": {"idle_timeout_ms": 5}}}), "invalid_option", "1000"),
    ({"type": "input_audio_buffer.commit"}, "input_audio_buffer_commit_empty", "100 ms"),
    (item(type="input_text", text="word " * 2000), "context_length_exceeded", "Shorten"),
    (item(type="input_text", text="\ud800"), "invalid_option", "unicode"),
    (item(type="output_text", text="x"), "invalid_item", "input_text"),
    (item(type="input_image", image_url="data:image/png;base64,AAAA"), "invalid_media", "image"),
    (item(type="input_image", image_url=__file__), "media_not_allowed", "--allow-folder"),
    (item(type="input_audio", audio=b64(silence(21))), "limit_exceeded", "Split"),
    (
        {**item(type="input_text", text="x"), "previous_item_id": "x"},
        "item_create_invalid_item_id",
        "no item",
    ),
    (
        {"type": "conversation.item.create", "item": {"id": "kept", "role": "user", "content": []}},
        "item_create_duplicate_item_id",
        "already",
    ),
    (
        {"type": "conversation.item.truncate", "item_id": "kept", "audio_end_ms": 0},
        "unsupported_content_type",
        "spoken",
    ),
    ({"type": "conversation.item.delete", "item_id": "x"}, "item_delete_invalid_item_id", "no item"),
    ({"type": "response.cancel"}, "response_cancel_not_active", "Cancellation failed"),
    (respond(conversation="other"), "invalid_option", "'auto' or 'none'"),
    (respond(input=[{"type": "item_reference", "id": "x"}]), "item_reference_invalid_item_id", "no item"),
    (
        respond(input=[item(type="input_text", text="word " * 2000)["item"]]),
        "context_length_exceeded",
        "fewer",
    ),
]


def test_a_bad_event_gets_an_error_and_changes_nothing(server):
    with realtime_call(server, **TEXT) as call:
        call.add({"id": "kept", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]})
        wrong = []
        for event, code, words in BAD:
            is_json = isinstance(event, dict)
            call.connection.send_raw(json.dumps(event | {"event_id": "mine"}) if is_json else event)
            answer = call.receive()
            assert answer["type"] == "error", str(event)[:200]
            error = answer["error"]
            if (error["code"], error["event_id"]) != (
                code,
                "mine" if is_json else None,
            ) or words not in error["message"]:
                wrong.append(error)
        assert wrong == []
        assert reply_of(call) == chat(server, ("user", "Hello"))


def test_one_response_at_a_time_and_cancelling_frees_its_slot(server):
    with realtime_call(server, max_speech_tokens=4000) as call:
        call.send("response.create")
        call.send("response.create")
        assert call.until("error")[-1]["error"]["code"] == "conversation_already_has_active_response"
        call.send("response.cancel")
        assert call.until("response.done")[-1]["response"]["status_details"]["reason"] == "client_cancelled"
        wait_until(lambda: is_idle(server.service.omni))


def test_a_cancel_that_comes_as_the_engine_takes_the_request_stops_it(server, monkeypatch):
    service, engine, requests = server.service, server.service.omni.engine, []

    async def reply():
        async with service.stream(user("Hello"), Options(max_new_tokens=900), exact_speech=False):
            pass

    async def cancelled_reply():
        task, submit = asyncio.ensure_future(reply()), engine.submit
        monkeypatch.setattr(
            engine, "submit", lambda each: [submit(each), requests.append(each), task.cancel()]
        )
        await asyncio.wait([task])
        return requests[0].aborted  # while the task, which a session keeps, still holds the stream

    assert asyncio.run_coroutine_threadsafe(cancelled_reply(), server.loop).result(60)


def test_a_reply_that_fails_ends_as_failed_and_the_session_lives_on(server, monkeypatch):
    with realtime_call(server, **TEXT) as call:
        with monkeypatch.context() as patch:
            patch.setattr(server.service.omni.engine.model.runner("thinker"), "graph", None)
            assert call.respond()[-1]["response"]["status"] == "failed"
        assert text_of(call.respond())
