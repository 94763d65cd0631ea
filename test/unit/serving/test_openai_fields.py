"""Each field in the `openai` package's request types takes effect, is refused, or gets a warning."""

import base64
import json
import re
from unittest.mock import patch

import pytest
from openai import APIStatusError
from openai.types.audio import SpeechCreateParams, TranslationCreateParams
from openai.types.audio.transcription_create_params import TranscriptionCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.completion_create_params import CompletionCreateParamsStreaming as TextCompletionParams
from openai.types.realtime import RealtimeClientEventParam
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from qwen25_omni_neuron.inputs.messages.parsing import items_of, parse_messages
from qwen25_omni_neuron.serving.responses.input import InputMessages
from support.media import write_picture, write_wav
from support.openai_fields import REFUSED, Walk
from support.realtime import realtime_call
from support.serving import MODEL, dial, next_event

HI = [{"role": "user", "content": "Hi"}]
SCHEMAS = [{"type": "object"}, {"type": "object", "required": ["a"]}]
BRIEF_SPEECH = {"max_speech_tokens": 2, "speech_quality": "fast", "seed": 1}
# Ids, times and the cache's share differ from one run to the next.
_CHANGING = re.compile(r'[0-9a-f]{20,}|\b1\d{9}\b|"cached_tokens": ?\d+')


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    return {
        "image": [write_picture(folder / f"{seed}.png", 28, 28 + 56 * seed).read_bytes() for seed in (0, 1)],
        "audio": [write_wav(folder / f"{seed}.wav", 0.2 + 0.2 * seed).read_bytes() for seed in (0, 1)],
    }


@pytest.fixture(scope="module")
def samples(media):
    images = [f"data:image/png;base64,{base64.b64encode(each).decode()}" for each in media["image"]]
    return {
        "model": [MODEL, "another"],
        "stream": [False, True],
        "voice": ["Chelsie", "Ethan"],
        "voice.id": ["Chelsie", "Ethan"],
        "schema": SCHEMAS,
        "parameters": SCHEMAS,
        "logit_bias": [{"1": 1}],
        "language": ["de", "fr"],
        "input_audio.data": [base64.b64encode(each).decode() for each in media["audio"]],
        **dict.fromkeys(("image_url.url", "file_data", "file_url"), images),
        "images": images,
        "annotations": [[]],
    }


@pytest.fixture
def runs(server):
    """What reaches the engine: each prompt, and the options that are not mere text for it."""
    omni, seen = server.service.omni, []
    stream_prompt = omni.stream_prompt

    def watched(prompt, options, **more):
        schema = (options.response_format or {}).get("json_schema", {}).get("schema")
        form = schema or bool(options.response_format)
        seen.append((prompt.token_ids.tolist(), vars(options) | {"response_format": form}))
        return stream_prompt(prompt, options, **more)

    with patch.object(omni, "stream_prompt", watched):
        yield seen


def outcome_of(response, runs, shown=lambda text: text):
    """What a request did, and the warnings in its body."""
    did, runs[:] = list(runs), []
    if response.status_code in (400, 404):
        return REFUSED
    assert response.status_code == 200, response.text
    found = re.findall(r'"warnings": (\[".*?"\])', response.text)
    text = re.sub(r', "warnings": \[".*?"\]', "", _CHANGING.sub("", response.text))
    return (did, response.headers["content-type"], shown(text)), tuple(found)


def test_chat(http, runs, samples):
    def send(body):
        speaks = "audio" in body.get("modalities", body)
        brief = BRIEF_SPEECH | {"seed": body["seed"]} if speaks else {}
        return outcome_of(http.post("/v1/chat/completions", json=body | brief), runs)

    tools = [{"type": "function", "function": {"name": "f"}}]
    walk = Walk(
        send, samples | {"audio.format": ["wav", "pcm16"]}, ["json_schema.schema", "messages.content"]
    )
    base = {"messages": HI, "model": MODEL, "stream": False, "max_tokens": 1, "seed": 1, "tools": tools}
    walk.run(CompletionCreateParamsStreaming, **base)
    assert walk.silent == {
        "response_format.json_schema.name",  # a label
        "response_format.json_schema.strict",  # a format is always enforced
        "service_tier",  # auto and default both ask for nothing
        "function_call",  # there can be no `functions` to choose from
        "stream_options.include_usage",  # a whole reply always has it
        "messages.name",  # only a user is named when there is no other speaker of that role
        "messages.audio.id",  # where it is unknown, the content is its transcript
        "messages.tool_call_id",  # ids matter once there are two calls
        "messages.tool_calls.id",
        "messages.content.image_url.detail",  # the picture is small already
        "messages.content.input_audio.format",  # the content tells it
    }
    assert {
        "messages.name",
        "messages.refusal",
        "messages.content.refusal",
        "audio.voice.id",
    } <= walk.effective
    assert {"store", "response_format.json_schema.description"} <= walk.warned and "user" in walk.effective


def test_text_completions(http, runs, samples):
    def send(body):
        return outcome_of(http.post("/v1/completions", json=body), runs)

    walk = Walk(send, samples | {"prompt": ["Hi", "Ho"]})
    walk.run(TextCompletionParams, prompt="Hi", model=MODEL, stream=False, max_tokens=1, seed=1)
    assert walk.silent == {"stream_options.include_usage"}  # a whole reply always has it
    assert {"echo", "logprobs", "stop"} <= walk.effective and {"suffix", "best_of"} <= walk.refused


def test_responses(http, runs, samples):
    def send(body):  # a setting that is only repeated has had no effect, but that is all that metadata is for
        response = http.post("/v1/responses", json=body)
        return outcome_of(response, runs, lambda text: re.findall(r'"metadata": {.*?}', text))

    walk = Walk(send, samples | {"image_url": samples["images"]}, ["image_url", "file_data", "call_id"])
    tools = [{"type": "function", "name": "f"}]
    walk.run(ResponseCreateParamsStreaming, input="Hi", stream=False, max_output_tokens=1, tools=tools)
    assert walk.silent == {
        *("text.format.name", "input.id", "input.status"),  # labels
        "text.format.strict",  # a format is always enforced
        "service_tier",  # auto and default both ask for nothing
        "input.call_id",  # ids matter once there are two calls
        "input.name",  # a result's, which repeats its call's
        *("input.content.detail", "input.output.detail"),  # the picture is small already
        *("input.content.filename", "input.output.filename"),  # the URL tells the type
    }
    assert {"input.content.refusal", "input.output.file_data", "tools.strict"} <= walk.effective
    assert {"prompt_cache_options.prewarm", "reasoning.summary", "input.content.annotations"} <= walk.warned
    assert "tools.allowed_callers" in walk.refused


def test_speech(http, runs, samples):
    def send(body):
        return outcome_of(http.post("/v1/audio/speech", json=body | BRIEF_SPEECH), runs)

    given = {"input": ["Hi there.", "Good day."], "response_format": ["pcm", "wav"]}
    walk = Walk(send, samples | given)
    walk.run(SpeechCreateParams, input="Hi there.", model=MODEL, voice="Chelsie", response_format="pcm")
    assert walk.silent == set()
    assert {"speed", "voice.id"} <= walk.effective


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for translations
@pytest.mark.parametrize(
    ("route", "kind"),
    [("transcriptions", TranscriptionCreateParamsStreaming), ("translations", TranslationCreateParams)],
)
def test_transcription(client, runs, samples, media, route, kind):
    def send(body):
        try:
            response = getattr(client.audio, route).with_raw_response.create(**body).http_response
            response.read()
        except APIStatusError as error:
            response = error.response
        return outcome_of(response, runs)

    walk = Walk(send, samples | {"file": media["audio"]})
    base = {"stream": False} if route == "transcriptions" else {}
    walk.run(kind, file=media["audio"][0], model=MODEL, response_format="verbose_json", **base)
    assert walk.silent <= {"chunking_strategy"}  # auto, which is all that it takes, is the default
    assert {"prompt", "temperature"} <= walk.effective


def test_realtime(server, runs, samples):
    def send(event):
        with dial(server) as connection:
            brief = {"output_modalities": ["text"], "max_output_tokens": 1, **BRIEF_SPEECH}
            session = {**brief, "tools": [{"type": "function", "name": "f"}]}
            item = {"type": "function_call", "id": "f", "call_id": "f", "name": "f", "arguments": "{}"}
            prelude = [
                {"type": "session.update", "session": session},
                {"type": "conversation.item.create", "item": item},
            ]
            for each in (*prelude, event, {"type": "input_audio_buffer.clear"}):
                connection.send(json.dumps(each))
            events = [next_event(connection) for _ in range(5)][4:]
            last = "response.done" if event["type"] == "response.create" else "input_audio_buffer.cleared"
            while events[-1]["type"] not in (last, "error"):
                events.append(next_event(connection))
        did, runs[:] = list(runs), []
        if events[-1]["type"] == "error":
            assert events[-1]["error"]["type"] == "invalid_request_error"
            return REFUSED
        events = [each for each in events if each["type"] != "input_audio_buffer.cleared"]
        warnings = tuple(text for each in events for text in each.pop("warnings", ()))
        return (did, _CHANGING.sub("", json.dumps(events))), warnings

    sounds = [base64.b64encode(bytes(size)).decode() for size in (9600, 19200)]
    given = {
        "image_url": samples["images"],
        "content.audio": sounds,
        "item.id": ["g", "h"],
        "audio_end_ms": [0, 1],
    }
    walk = Walk(send, samples | given, ["tools.name"])
    walk.run(RealtimeClientEventParam)
    assert walk.silent == {
        *("event_id", "item.object", "item.status"),  # labels
        *("response.input.id", "response.input.object", "response.input.status"),  # and again
        "response.input.call_id",  # ids matter once there is a result
        "response.audio.output.format.rate",  # it has one value
    }
    assert {"response.tools.description", "session.audio.input.turn_detection.threshold"} <= walk.effective
    assert {
        "session.audio.input.noise_reduction",
        "response.reasoning.effort",
        "item.content.audio",
    } <= walk.warned


def test_a_stream_carries_the_warning(client):
    asked = {"model": MODEL, "stream": True, "store": True, "service_tier": "flex"}
    *_, chunk = client.chat.completions.create(messages=HI, max_tokens=1, **asked)
    *_, event = client.responses.create(input="Hi", max_output_tokens=1, **asked)
    assert chunk.warnings == event.response.warnings == ["This server ignored service_tier, store."]


def test_a_count_warns_as_its_reply_would(http):
    schema = {"properties": {"a": {"description": "In French"}}}
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    body = {"messages": HI, "max_tokens": 1, "store": True, "response_format": form}
    counted = http.post("/tokenize", json=body).json()["warnings"]
    assert counted == http.post("/v1/chat/completions", json=body).json()["warnings"][:2]
    assert "descriptions" in counted[1]


def test_a_picture_in_a_file_part_takes_its_detail(samples):
    part = {"type": "input_file", "file_data": samples["images"][0], "detail": "low"}
    (item,) = items_of(parse_messages(InputMessages(None, [{"role": "user", "content": [part]}]).messages))
    assert item.options == {"max_pixels": 512 * 512}


def test_a_live_reply_names_its_conversation_and_has_the_engines_warnings(server):
    tool = {"type": "function", "name": "f", "parameters": {"type": "object"}}
    with realtime_call(server, output_modalities=["text"], max_output_tokens=1, tools=[tool]) as call:
        first, second = call.respond()[-1], call.respond(tool_choice="required")[-1]
    assert first["response"]["conversation_id"] == second["response"]["conversation_id"] != ""
    assert "warnings" not in first
    assert "cut the reply in a tool call" in second["warnings"][0]
