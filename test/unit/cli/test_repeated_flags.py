"""No command keeps only the last value of a flag."""

from itertools import permutations

import click
import pytest

from qwen25_omni_neuron.cli.main import cli, main


def resolve(*words):
    """Goes as far as the command line does before the command reads its flags."""
    return cli.resolve_command(click.Context(cli), list(words))[2]


def options(name):
    return [each for each in cli.commands[name].params if isinstance(each, click.Option)]


@pytest.mark.parametrize("name", cli.commands)
def test_every_flag_collects_its_values_or_refuses_a_second(name):
    for option in options(name):
        first, second = option.opts[0], option.opts[-1]
        if option.is_flag:
            same, different = [first, second], [first, *option.secondary_opts]
        else:
            same, different = [first, "a=1", second, "a=1"], [first, "a=1", second, "b=2"]
        assert resolve(name, *same) == same
        if option.multiple:
            assert resolve(name, *different) == different
        elif len(different) > 1:
            with pytest.raises(click.UsageError, match=f"^{max(option.opts, key=len)}.* more than once"):
                resolve(name, *different)


@pytest.mark.parametrize(
    "words",
    [
        "compile --buckets dit=2,4 --buckets=dit=8",
        "lower --place dit=cpu,talker=cpu --place talker=cuda",
        "compile --place dit=cpu,dit=cuda",
        "encode --option max_pixels=1 --option max-pixels=2",
    ],
)
def test_a_repeatable_flag_takes_each_name_once(words):
    with pytest.raises(click.UsageError, match="more than once"):
        resolve(*words.split())


def test_what_only_looks_like_a_repeat_is_taken():
    assert resolve("run", "--prompt", "--lora", "--lora", "a", "--stop", "a=1", "--stop", "a=2")
    assert resolve("vllm", "--port", "1", "--", "--port", "2")


def test_compiler_flags_are_joined_and_a_components_own_win_in_any_order():
    def parsed(*values):
        words = ["model", "out", *(f"--compiler-flags={value}" for value in values)]
        return cli.commands["compile"].make_context("compile", words).params["compiler_flags"]

    assert parsed("dit=-O1", "dit=--verbose=info") == {"dit": "-O1 --verbose=info"}
    assert parsed("-O1", "--verbose=info")["talker"] == "-O1 --verbose=info"
    for values in permutations(["dit=-O1", "-O2"]):
        assert (parsed(*values)["dit"], parsed(*values)["talker"]) == ("-O1", "-O2")


def test_two_adapters_are_refused_before_anything_is_opened(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "no-folder", "--lora", "a", "--prompt", "Hi", "--lora=b"])
    said = capsys.readouterr().err
    assert "Usage: qwen25-omni run" in said and "--lora is given more than once" in said
