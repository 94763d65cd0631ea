"""`/v1/responses` through the official client, with every object checked against its types."""

import base64
import json
from itertools import groupby

import openai
import pytest

from qwen25_omni_neuron.engine.outputs import TextDelta, ToolCallDelta
from qwen25_omni_neuron.serving.responses.output import Output
from support.builds import user
from support.media import write_picture, write_wav
from support.responses import checked_events, checked_response
from support.serving import MODEL

SHORT = {"model": MODEL, "input": "Hello", "max_output_tokens": 4}
CALL = {"type": "function_call", "call_id": "call_1", "name": "switch", "arguments": "{}"}


@pytest.fixture(scope="module")
def post(http):
    return lambda **fields: http.post("/v1/responses", content=json.dumps(SHORT | fields))


def kinds(events):
    return [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)]


def assert_same(response, reply):
    assert response.output_text == reply.text
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (reply.usage.prompt_tokens, len(reply.token_ids))


def test_a_cut_reply_is_incomplete_whole_and_streamed(post, omni):
    reply = omni.generate([{"role": "system", "content": "Be brief."}, *user("Hello")], max_new_tokens=4)
    events = checked_events(post(instructions="Be brief.", stream=True).text)
    assert kinds(events) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    assert (events[0].response.output, events[2].item.content, events[3].part.text) == ([], [], "")
    assert "".join(event.delta for event in events[4:-4]) == events[-4].text == reply.text
    for response in (events[-1].response, checked_response(post(instructions="Be brief.").json())):
        assert_same(response, reply)
        assert response.status == response.output[0].status == "incomplete"
        assert response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize("end", [slice(-2, None), slice(None)], ids=["some text", "no text"])
def test_the_stream_helper_and_its_output_as_input(client, omni, end):
    stop = omni.generate(user("Hello"), max_new_tokens=4).text[end]
    reply = omni.generate(user("Hello"), max_new_tokens=4, stop=stop)
    with client.responses.stream(**SHORT, extra_body={"stop": stop}) as stream:
        response = stream.get_final_response()
    assert_same(response, reply)
    assert response.status == "completed"
    more = client.responses.create(**SHORT | {"input": [*user("Hello"), *response.output, *user("More")]})
    history = [*user("Hello"), {"role": "assistant", "content": reply.text}, *user("More")]
    assert_same(more, omni.generate(history, max_new_tokens=4))


def test_text_and_the_calls_after_it_are_replayed_as_one_turn(post, omni):
    said = {"role": "assistant", "content": "Wait."}
    results = [{"type": "function_call_output", "call_id": name, "output": "Done."} for name in "ab"]
    items = [*user("Hi"), said, *(CALL | {"call_id": name} for name in "ab"), *results]
    call = {"id": "a", "type": "function", "function": {"name": "switch", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": "Done."}
    reply = omni.generate([*user("Hi"), said | {"tool_calls": [call] * 2}, result, result], max_new_tokens=4)
    assert_same(checked_response(post(input=items).json()), reply)
    items[-1]["output"] = [{"type": "input_text", "text": 1}]
    assert "input[5].output[0]" in post(input=items).json()["error"]["message"]


def test_images_and_audio(client, omni, tmp_path):
    image, clip = write_picture(tmp_path / "a.png"), write_wav(tmp_path / "a.wav")
    picture, sound = (base64.b64encode(path.read_bytes()).decode() for path in (image, clip))
    content = [
        {"type": "input_image", "image_url": f"data:image/png;base64,{picture}", "detail": "auto"},
        {"type": "input_audio", "input_audio": {"data": sound, "format": "wav"}},
        {"type": "input_file", "file_data": sound, "filename": "a.wav"},
        {"type": "input_file", "file_data": f"data:image/png;base64,{picture}"},
        {"type": "input_text", "text": "Hi"},
    ]
    ours = user({"image": image}, {"audio": clip}, {"audio": clip}, {"image": image}, {"text": "Hi"})
    response = client.responses.create(**SHORT | {"input": user(*content)})
    assert_same(response, omni.generate(ours, max_new_tokens=4))


def test_logprobs(post, omni):
    tokens = omni.generate(user("Hello"), max_new_tokens=4, logprobs=True).logprobs
    events = checked_events(post(include=["message.output_text.logprobs"], top_logprobs=2, stream=True).text)
    streamed = [each for event in events if event.type.endswith(".delta") for each in event.logprobs]
    for sent in (streamed, events[-1].response.output[0].content[0].logprobs):
        assert [each.logprob for each in sent] == pytest.approx([each.logprob for each in tokens], abs=1e-4)
        assert [len(each.top_logprobs) for each in sent] == [2] * 4


def test_text_and_calls_become_items_in_their_order():
    calls = [
        ToolCallDelta(0, "a", "f", "{"),
        ToolCallDelta(0, "a", "f", "}"),
        ToolCallDelta(1, "b", "f", "{"),
    ]
    output = Output()
    events = [event for delta in (TextDelta("Hi"), *calls, TextDelta("")) for event in output.add(delta)]
    events += output.finish("incomplete")
    ends = [(e["type"].split(".")[-1], e["output_index"]) for e in events if "output_item" in e["type"]]
    assert ends == [(end, index) for index in range(3) for end in ("added", "done")]
    assert [item.get("arguments") for item in output.items] == [None, "{}", "{"]
    assert [item["status"] for item in output.items] == ["completed", "completed", "incomplete"]


def test_a_failure_in_mid_stream(server, post, client, monkeypatch):
    def fail(_):
        raise RuntimeError("a secret")

    monkeypatch.setattr(server.service.metrics, "observe", fail)  # which follows the last delta
    text = post(stream=True).text
    *_, error, failed = events = checked_events(text)
    assert kinds(events)[-3:] == ["output_text.delta", "error", "failed"]
    assert (error.code, failed.response.error.code) == ("internal_error", "server_error")
    assert failed.response.output[0].status == "incomplete" and "secret" not in text
    with pytest.raises(openai.APIError, match="The server failed"):
        list(client.responses.create(**SHORT, stream=True))
    assert post().status_code == 500


def test_options_that_ask_for_nothing(post):
    neutral = post(
        reasoning={"effort": "none", "summary": None},
        text={"format": {"type": "text"}, "verbosity": "medium"},
        include=["reasoning.encrypted_content"],
        tools=[],
        tool_choice="auto",
        background=False,
        previous_response_id=None,
        truncation="disabled",
        store=True,
        metadata={"run": "1"},
    )
    assert checked_response(neutral.json()).output_text == checked_response(post().json()).output_text
    assert neutral.json()["metadata"] == {"run": "1"}


@pytest.mark.parametrize(
    ("fields", "param", "said"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "earlier turns in `input`"),
        ({"conversation": "conv_1"}, "conversation", "earlier turns in `input`"),
        ({"background": True}, "background", "stream it"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "'web_search'"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search'"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name", "beside its `type`"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "json_object"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort", 'set it to "none"'),
        ({"max_tokens": 3}, "max_tokens", "Use max_output_tokens"),
        ({"max_output_tokens": 5000}, "max_output_tokens", "lower max_output_tokens to"),
        ({"top_p": 2}, "top_p", "from 0 to 1"),
        ({"text": {"format": {"type": "xml"}}}, "text.format.type", "json_schema"),
        ({"input": []}, "input", "no message"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "Send the item itself"),
        ({"input": [*user("Hi"), CALL | {"name": ""}]}, None, "input[1] has the name"),
        ({"input": [CALL | {"name": None}]}, "input[0].name", "needs a string"),
        ({"input": user({"type": "input_image", "file_id": "f"})}, "input[0].content[0]", "data: URL"),
        (
            {"input": user({"type": "input_file", "file_data": "", "filename": "a.pdf"})},
            "input[0].content[0]",
            "as text",
        ),
        (
            {"instructions": "Hi", "input": user({"type": "input_image", "image_url": "data:;base64,AAAA"})},
            None,
            "input[0].content[0]",
        ),
    ],
)
def test_refusals_name_the_field_as_it_was_sent(post, fields, param, said):
    response = post(stream=True, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert said in error["message"]


@pytest.mark.parametrize("name", ["input", "instructions", "text", "tools", "tool_choice", "metadata"])
def test_odd_values_are_refused_or_answered_validly(post, name):
    items = [{}, {"type": []}, {"role": [], "content": [1]}, {"type": "function"}, CALL]
    for value in (
        1,
        "",
        "\ud800",
        [None],
        {"format": {"type": "json_schema"}},
        *items,
        *([each] for each in items),
    ):
        response = post(max_output_tokens=1, **{name: value})
        if response.status_code != 400:
            checked_response(response.json())
