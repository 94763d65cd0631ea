"""Whatever a client sends, its session has no internal error and goes on answering."""

import copy
import json
import os
import re
from functools import reduce
from operator import getitem

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.files import image_bytes
from support.media import picture, sound
from support.realtime import RATE, SHORT, b64
from support.serving import dial, next_event, running_server

EXAMPLES = int(os.environ.get("QWEN25_OMNI_FUZZ_EXAMPLES", 60))  # sessions in each test
CLIP = b64((sound(0.12, RATE) * 32767).astype("<i2"))
PCM = {"type": "audio/pcm", "rate": RATE}
PARAMETERS = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
REPLY = {
    **SHORT,
    "instructions": "Be brief.",
    "output_modalities": ["audio"],
    "temperature": 0.5,
    "repetition_penalty": 1.1,
    "logit_bias": {"5": 1},
    "stop": ["no"],
    "speech_temperature": 0.5,
    "tools": [
        {
            "type": "function",
            "name": "light",
            "description": "A lamp",
            "parameters": PARAMETERS,
            "strict": False,
        }
    ],
    "tool_choice": {"type": "function", "name": "light"},
    "parallel_tool_calls": False,
}
DETECTION = {
    "type": "server_vad",
    "threshold": 0.5,
    "prefix_padding_ms": 100,
    "silence_duration_ms": 200,
    "eagerness": "high",
    "create_response": True,
    "interrupt_response": True,
    "idle_timeout_ms": 1000,
}
TRANSCRIPTION = {"model": "any", "language": "en", "prompt": "Ducks"}
OUTPUT = {"format": PCM, "voice": "Ethan", "speed": 1.5}


def event(kind, **fields):
    return {"type": kind, "event_id": "mine", **fields}


def create(kind="message", **item):
    return event("conversation.item.create", item={"type": kind, **item}, previous_item_id="call")


def update(**session):
    return event("session.update", session={"type": "realtime", **session})


# Each session starts with these, so that an event has something to name.
HISTORY = [
    update(audio={"input": {"turn_detection": None}}),
    create("function_call", id="call", call_id="a", name="light", arguments="{}")
    | {"previous_item_id": None},
    create(id="said", role="assistant", content=[{"type": "output_audio", "transcript": "Hello there."}]),
    event("input_audio_buffer.append", audio=CLIP),
]
VALID = [
    update(**REPLY),
    update(audio={"input": {"format": PCM, "turn_detection": DETECTION, "transcription": TRANSCRIPTION}}),
    update(audio={"output": OUTPUT}),
    update(
        truncation={
            "type": "retention_ratio",
            "retention_ratio": 0.5,
            "token_limits": {"post_instructions": 9},
        }
    ),
    update(type="transcription"),
    event("input_audio_buffer.append", audio=CLIP),
    event("input_audio_buffer.commit"),
    event("input_audio_buffer.clear"),
    create(id="new", role="user", content=[{"type": "input_text", "text": "Hi"}]),
    create(role="user", content=[{"type": "input_audio", "audio": CLIP, "transcript": "Hi"}]),
    create(
        role="user",
        content=[
            {
                "type": "input_image",
                "image_url": f"data:image/png;base64,{b64(image_bytes(picture(28, 28)))}",
                "detail": "low",
            }
        ],
    ),
    create("function_call", call_id="b", name="light", arguments='{"on": true}'),
    create("function_call_output", call_id="a", output="Done."),
    event("conversation.item.retrieve", item_id="said"),
    event("conversation.item.truncate", item_id="said", content_index=0, audio_end_ms=50),
    event("conversation.item.delete", item_id="said"),
    event("response.create", response={**REPLY, "audio": {"output": OUTPUT}, "metadata": {"a": "b"}}),
    event(
        "response.create",
        response={
            "conversation": "none",
            "input": [
                {"type": "item_reference", "id": "said"},
                {"type": "function_call_output", "call_id": "a", "output": "Done."},
            ],
        },
    ),
    event("response.cancel", response_id=None),
]


def places(value, path=()):
    """The path of everything inside a JSON value."""
    inside = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, each in inside:
        yield (*path, key)
        yield from places(each, (*path, key))


FIELDS = [(index, path) for index, each in enumerate(VALID) for path in places(each)]
VALUES = [reduce(getitem, path, VALID[index]) for index, path in FIELDS]
NAMES = st.sampled_from(sorted({path[-1] for _, path in FIELDS if isinstance(path[-1], str)}))
TEXT = st.text(st.characters(), max_size=20)  # lone surrogates too, which JSON can escape
EDGES = st.sampled_from([-1, 0, 2**63, 10**400, 1e308, "", "inf", "\0", "\ud800", "<|AUDIO|>", "x" * 600])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT | EDGES | st.sampled_from(VALUES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES | TEXT, inner, max_size=3),
    max_leaves=5,
)


@st.composite
def mutated(draw):
    """A valid event with a field replaced, removed or added."""
    index, (*parents, key) = draw(st.sampled_from(FIELDS))
    changed = copy.deepcopy(VALID[index])
    holder, change = (
        reduce(getitem, parents, changed),
        draw(st.sampled_from(["edge", "any", "remove", "add"])),
    )
    if change == "remove":
        del holder[key]
    elif change == "add" and isinstance(holder, dict):
        holder[draw(NAMES | TEXT)] = draw(JSON)
    else:
        holder[key] = draw(EDGES if change == "edge" else JSON)
    return changed


@pytest.fixture(scope="module")
def server(compiled):
    """Its defaults keep a reply short when a mutation removes the limits."""
    with running_server(compiled, max_new_tokens=2, max_speech_tokens=2, speech_quality="fast") as running:
        yield running


def errors_of(connection, messages):
    """Sends the messages, and returns the code of each error until the session answers a last event."""
    for message in [*messages, json.dumps({"type": "conversation.item.retrieve", "event_id": "the last"})]:
        connection.send(message)
    codes = []
    while (error := error_in(next_event(connection))).get("event_id") != "the last":
        codes += [error["code"]] if error else []
    return codes


def error_in(received):
    details = received.get("response", {}).get("status_details") or {}
    return received.get("error") or details.get("error") or {}


def check(server, messages):
    with dial(server) as connection:
        assert errors_of(connection, map(json.dumps, HISTORY)) == []
        codes = errors_of(connection, messages)
        assert "internal_error" not in codes
        connection.send(json.dumps(event("input_audio_buffer.clear")))
        while (received := next_event(connection))["type"] != "input_audio_buffer.cleared":
            assert error_in(received).get("code") != "internal_error"
    return codes


def test_the_events_to_mutate_are_valid_and_of_every_type(server):
    for valid in VALID[:-1]:
        assert check(server, [json.dumps(valid)]) == [], valid
    assert check(server, [json.dumps(VALID[-1])]) == ["response_cancel_not_active"]
    with dial(server) as connection:
        connection.send("{}")
        next_event(connection)
        listed = next_event(connection)["error"]["message"]
    kinds = {valid["type"] for valid in VALID}
    assert set(re.findall(r"\w+(?:\.\w+)+", listed)) == kinds


@settings(max_examples=EXAMPLES // 4)
@given(st.lists(st.text() | st.binary(), min_size=1, max_size=8))
def test_any_message_is_refused(server, messages):
    assert len(check(server, messages)) == len(messages)


@settings(max_examples=EXAMPLES // 4)
@given(st.lists(JSON, min_size=1, max_size=8))
def test_any_json(server, values):
    check(server, map(json.dumps, values))


@settings(max_examples=EXAMPLES)
@given(st.lists(mutated() | st.sampled_from(VALID), min_size=6, max_size=12))
def test_mutated_events(server, events):
    check(server, map(json.dumps, events))
