"""Schemas, tools and log probabilities on the command line."""

import json

import pytest
from click.testing import CliRunner

from qwen25_omni_neuron import Omni
from qwen25_omni_neuron.cli.main import cli
from support.builds import user

PORT = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cork"]}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": PORT}}]
FORCED = ["--tools", json.dumps(TOOLS), "--tool-choice", "tide", "--max-new-tokens", 60]


def command(*arguments, typed=None):
    return CliRunner().invoke(cli, list(map(str, arguments)), input=typed, catch_exceptions=False)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("json_object", {"type": "json_object"}),
        (' {"type": "json_object"}', {"type": "json_object"}),
        ('{"enum": [1]}', {"type": "json_schema", "json_schema": {"name": "reply", "schema": {"enum": [1]}}}),
    ],
)
def test_a_format_is_a_name_a_schema_or_openais_object(given, meant):
    parsed = cli.commands["run"].make_context("run", ["folder", "--response-format", given])
    assert parsed.params["response_format"] == meant


@pytest.mark.parametrize(
    ("given", "words"),
    [("{port: 1}", "single quotes"), ("absent.json", "Cannot read"), (__file__, "Correct it there")],
)
def test_bad_json_is_refused_with_its_flag(given, words):
    result = command("run", "folder", "--prompt", "Hi", "--tools", given)
    assert result.exit_code == 2
    assert "--tools" in result.stderr
    assert words in result.stderr


def test_a_schema_from_a_file_shapes_the_reply(compiled, tmp_path):
    (tmp_path / "port.json").write_text(json.dumps(PORT), encoding="utf-16")
    result = command("run", compiled, "--prompt", "Where?", "--response-format", tmp_path / "port.json")
    assert json.loads(result.stdout) in ({"port": "Brest"}, {"port": "Cork"})


def test_a_call_is_printed_as_its_name_and_arguments_and_tools_are_counted(compiled, omni):
    expected = omni.generate(user("When?"), tools=TOOLS, tool_choice="tide")
    result = command("run", compiled, "--prompt", "When?", *FORCED)
    assert result.stdout == f"tide {expected.tool_calls[0].arguments}\n"
    counted = command("count", compiled, "--prompt", "When?", "--json", *FORCED[:2])
    assert json.loads(counted.stdout)["prompt_tokens"] == expected.usage.prompt_tokens


def test_log_probabilities_follow_the_text(compiled, omni):
    expected = omni.generate(user("Hi"), max_new_tokens=2, logprobs=True, top_logprobs=2)
    flags = ["--max-new-tokens=2", "--logprobs", "--top-logprobs=2"]
    printed = command("run", compiled, "--prompt", "Hi", *flags).stdout.removesuffix("\n").rsplit("\n", 2)[1:]
    for line, chosen in zip(printed, expected.logprobs, strict=True):
        assert float(line.split()[0]) == pytest.approx(chosen.logprob, abs=1e-3)
        assert all(repr(each.token) in line for each in chosen.top_logprobs)


def test_chat_asks_for_a_calls_result_and_sends_it(compiled, monkeypatch):
    asked, stream = [], Omni.stream

    def noting(self, messages, **options):
        asked.append((messages, options["tool_choice"]))
        return stream(self, messages, **options)

    monkeypatch.setattr(Omni, "stream", noting)
    result = command("chat", compiled, *FORCED, typed="When?\n6:15\n")
    assert "Type the result of tide." in result.stderr
    assert "Error" not in result.stderr
    (_, said, answer), choice = asked[1]
    assert (answer["tool_call_id"], answer["content"][0]["text"]) == (said["tool_calls"][0].id, "6:15")
    assert choice == "auto"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([*FORCED[:-1], 3], "cut the reply in a tool call"),
        (["--response-format", json.dumps(PORT), "--max-new-tokens", 3], "cut the reply in its JSON"),
        ([*FORCED, "--speak", "out.wav"], "Nothing was spoken"),
    ],
)
def test_an_empty_or_cut_result_is_explained(compiled, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    assert words in command("run", compiled, "--prompt", "Where?", *flags).stderr
