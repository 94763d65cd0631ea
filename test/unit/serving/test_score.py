"""`score` as a route, a batch's line and a command, and `continue_final_message` in each."""

import base64
import json

import pytest
from click.testing import CliRunner

from qwen25_omni_neuron.cli.main import cli
from support.batches import line, results, run
from support.builds import CONTEXT, user
from support.media import write_picture
from support.serving import MODEL

CHOICES = ["billing", "shipping", "say\n\x1b[2J"]
OPENED = [*user("Which?"), {"role": "assistant", "content": "It is"}]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return write_picture(tmp_path_factory.mktemp("media") / "a.png")


@pytest.fixture(scope="module")
def expected(omni, image):
    return omni.score(user({"image": image}, "Which?"), CHOICES).as_json()


def command(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_route(http, server, image, expected):
    def counted():
        return server.service.metrics.registry.get_sample_value(
            "qwen25_omni_tokens_total", {"kind": "prompt"}
        )

    url = f"data:image/png;base64,{base64.b64encode(image.read_bytes()).decode()}"
    messages, before = user({"type": "image_url", "image_url": {"url": url}}, "Which?"), counted()
    body = http.post("/v1/score", json={"messages": messages, "choices": CHOICES, "store": True}).json()
    assert expected | {"model": MODEL, "warnings": ["This server ignored store.", *expected["warnings"]]} == {
        name: body[name] for name in (*expected, "model")
    }
    assert counted() - before == body["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({"choices": None}, 400, "choices"),
        ({"choices": []}, 400, "choices"),
        ({"choices": ["a", "a"]}, 400, "choices"),
        ({"choices": ["a " * CONTEXT]}, 400, "choices"),
        ({"temperature": 1}, 400, "temperature"),
        ({"stream": True}, 400, "stream"),
        ({"model": "another"}, 404, "model"),
        ({"messages": user({"image": "/etc/hostname"})}, 400, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_is_refused(http, body, status, param):
    response = http.post("/v1/score", json={"messages": user("Hi"), "choices": ["a"]} | body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)


def test_a_batch_keeps_its_scores_until_the_choices_change(compiled, image, expected, tmp_path):
    def scores(choices, *flags):
        messages = user({"image": str(image)}, "Which?")
        (tmp_path / "in").write_bytes(line("a", "/v1/score", messages=messages, choices=choices))
        assert run(compiled, tmp_path, *flags) == 0
        return results(tmp_path)[0]["response"]["body"]

    first = scores(CHOICES)
    assert first["scores"] == expected["scores"]
    assert scores(CHOICES, "--temperature=1", "--max-new-tokens=1") == first
    assert [each["choice"] for each in scores(["a", "b"])["scores"]] == ["a", "b"]


def test_the_command(compiled, image, expected):
    flags = ["--image", image, "--prompt", "Which?", *(f"--choice={each}" for each in CHOICES)]
    assert json.loads(command("score", compiled, *flags, "--json")) == expected
    _, *rows = (row.split(maxsplit=2) for row in command("score", compiled, *flags).splitlines())
    assert [(float(share), float(logprob), json.loads(text)) for share, logprob, text in rows] == [
        (round(each["probability"], 4), round(each["logprob"], 4), each["choice"])
        for each in expected["scores"]
    ]


def test_every_way_in_can_continue_a_message(omni, client, http, compiled, tmp_path):
    expected = omni.generate(OPENED, continue_final_message=True, max_new_tokens=4)
    tokens, vllm = (
        expected.usage.prompt_tokens,
        {"continue_final_message": True, "add_generation_prompt": False},
    )
    chat = client.chat.completions.create(model=MODEL, messages=OPENED, max_tokens=4, extra_body=vllm)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (expected.text, tokens)
    body = {"messages": OPENED, **vllm}
    assert http.post("/tokenize", json=body).json()["count"] == tokens
    assert http.post("/v1/score", json=body | {"choices": ["a"]}).json()["usage"]["prompt_tokens"] == tokens
    (file := tmp_path / "messages.json").write_text(json.dumps(OPENED))
    flags = [compiled, "--messages", file, "--continue-final-message", "--json"]
    assert json.loads(command("run", *flags, "--max-new-tokens=4"))["token_ids"] == expected.token_ids
    assert json.loads(command("count", *flags))["prompt_tokens"] == tokens


@pytest.mark.parametrize("both", [True, False])
def test_add_generation_prompt_cannot_contradict_it(http, both):
    body = {"messages": OPENED, "continue_final_message": both, "add_generation_prompt": both}
    assert http.post("/v1/chat/completions", json=body).json()["error"]["param"] == "add_generation_prompt"
