"""A load tool and a chat app's request, against `qwen25-omni serve` on the trained stand-in."""

import json

import pytest
from openai import OpenAI

pytestmark = pytest.mark.clients


def test_guidellm_gets_the_lengths_that_it_asks_for(python, port, key, trained_standin, tmp_path):
    report, requests, tokens = tmp_path / "report.json", 3, 24
    result = python(
        *("-m", "guidellm", "run"),
        f"--backend=kind=openai_http,target=http://127.0.0.1:{port},api_key={key}",
        f"--tokenizer=kind=huggingface_auto,model={trained_standin}",
        f"--data=kind=synthetic_text,prompt_tokens=32,output_tokens={tokens}",
        "--profile=kind=synchronous",
        f"--constraint=kind=max_requests,count={requests}",
        f"--output=kind=json,path={report}",
    )
    assert result.returncode == 0, result.stdout
    (benchmark,) = json.loads(report.read_text())["benchmarks"]
    assert benchmark["requests"]["errored"] == []
    assert [each["output_tokens"] for each in benchmark["requests"]["successful"]] == [tokens] * requests


def test_open_webuis_greeting_is_answered(port, key):
    """A new chat in Open WebUI 0.12 sends 36 tools, with no `tool_choice` and no limit on the reply."""
    tools = [chat_app_tool(number) for number in range(36)]
    assert len(json.dumps(tools)) == pytest.approx(26_000, rel=0.05)  # as large as the real ones
    with OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key) as client:
        messages = [{"role": "user", "content": "hi"}]
        chunks = list(
            client.chat.completions.create(model="omni", messages=messages, tools=tools, stream=True)
        )
    choices = [chunk.choices[0] for chunk in chunks]
    assert any(choice.delta.content or choice.delta.tool_calls for choice in choices)
    assert choices[-1].finish_reason in ("stop", "length", "tool_calls")


def chat_app_tool(number):
    """A tool in Open WebUI's style: not strict, with defaults, optional arguments and open objects."""
    text = {"type": "string"}
    state = {"default": "open", "enum": ["open", "done", "dropped"], "type": "string"}
    step = {"properties": {"title": text, "state": state}, "required": ["title"], "type": "object"}
    page = {"properties": {"body": text, "kind": {"const": "plain", **text}}, "additionalProperties": False}
    kinds = {
        "words": text,
        "limit": {"default": 5, "type": "integer"},
        "exact": {"default": False, "type": "boolean"},
        "shelves": {"items": text, "type": "array"},
        "edits": {"items": {"additionalProperties": True, "type": "object"}, "type": "array"},
        "steps": {"items": step, "type": "array"},
        "pages": {"items": {**page, "type": "object"}, "type": "array"},
    }
    names = [list(kinds)[(number + offset) % len(kinds)] for offset in range(number % 6)]
    properties = {
        name: {**kinds[name], "description": f"The {name} that this search of the library should use"}
        for name in names
    }
    description = (
        f"Looks through room {number} of the reader's library, and returns whatever matches as a list. "
        "Use it when the reader mentions something that they wrote or saved before, and never to guess."
    )
    parameters = {"properties": properties, **({"required": names[:1]} if names else {}), "type": "object"}
    return {
        "type": "function",
        "function": {"name": f"search_room_{number}", "description": description, "parameters": parameters},
    }
