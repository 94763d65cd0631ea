"""What --help tells a newcomer."""

import re

import click
import pytest
from click.testing import CliRunner

from qwen25_omni_neuron.cli.main import cli
from qwen25_omni_neuron.engine.options import OPTIONS, SCOPE_OPTIONS

FLAGS = {
    (name, flag.name): flag
    for name, command in cli.commands.items()
    for flag in command.params
    if isinstance(flag, click.Option)
}


def test_every_flag_opens_with_a_sentence():
    def explains(text):
        first = re.match(r"[A-Z`][^\[]*?\.(?= |$)", text or "")
        fragment = first and first[0].split()[0] in ("Of", "For", "Or", "From", "Such")
        return first and len(first[0].split()) >= 4 and not fragment

    assert {name: flag.help for name, flag in FLAGS.items() if not explains(flag.help)} == {}


def test_each_summary_is_a_whole_sentence_at_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    # Click leaves two columns free. Left to itself, its test runner would use all 80.
    listing = CliRunner().invoke(cli, ["--help"], terminal_width=78).output.split("Commands:\n")[1]
    summaries = dict(line.split(maxsplit=1) for line in listing.splitlines())
    assert summaries == {
        name: re.match(r".*?\.(?=\s|$)", command.help, re.DOTALL)[0] for name, command in cli.commands.items()
    }


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("run", OPTIONS.keys() - SCOPE_OPTIONS),
        ("chat", OPTIONS.keys() - {*SCOPE_OPTIONS, "continue_final_message"}),
        ("count", ["voice", "max_new_tokens", "use_audio_in_video", "tools"]),
        ("encode", ["use_audio_in_video"]),
    ],
)
def test_request_flags_are_the_engines_options(command, names):
    parsed = cli.commands[command].make_context(command, [], resilient_parsing=True).params
    for name in names:
        flag, option = FLAGS[command, name], OPTIONS[name]
        assert flag.help.startswith(option.help)
        assert tuple(getattr(flag.type, "choices", ())) == option.choices
        assert parsed[name] == option.default
