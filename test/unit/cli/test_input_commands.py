"""`count`, `encode` and `run --messages`."""

import json
import shutil
from dataclasses import asdict

import pytest
from click.testing import CliRunner

from qwen25_omni_neuron.cli.main import cli
from support.builds import user
from support.media import write_picture


def output_of(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_count_needs_no_weights(omni, compiled, standin, tmp_path):
    bare = shutil.copytree(standin, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors", "*.pt"))
    image = write_picture(tmp_path / "a.png")
    expected, flags = omni.count(user({"image": image}, "Hi")), ("--image", image, "--prompt", "Hi")
    assert json.loads(output_of("count", compiled, "--weights", bare, *flags, "--json")) == asdict(expected)
    lines = output_of("count", bare, *flags).splitlines()
    assert [int(line.split()[0]) for line in lines] == [12, expected.text_tokens, expected.prompt_tokens]
    assert lines[-1].endswith("8192")


def test_an_encoded_file_runs_from_a_flag_or_from_messages(omni, compiled, tmp_path):
    image, saved = write_picture(tmp_path / "a.png"), tmp_path / "a.safetensors"
    flags = ("--image", image, "--option", "max_pixels=6272")
    assert output_of("encode", compiled, saved, *flags) == f"{saved}\n"
    expected = omni.generate(user({"image": image, "max_pixels": 6272}, "Hé"), max_new_tokens=4)
    (file := tmp_path / "a.json").write_text(json.dumps(user({"image_embeds": str(saved)}, "Hé")), "utf-16")
    for flags in (("--messages", file), ("--image-embeds", saved, "--prompt", "Hé")):
        reply = json.loads(output_of("run", compiled, *flags, "--max-new-tokens", 4, "--json"))
        assert reply["token_ids"] == expected.token_ids
        assert reply["usage"]["prompt_tokens"] == expected.usage.prompt_tokens


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run out --messages FILE --prompt Hi", "whole conversation"),
        ("encode out a.safetensors", "exactly one"),
        ("encode out FILE --image FILE", "Name another output"),
        ("encode out a.safetensors --image FILE --option fps", "NAME=NUMBER"),
    ],
)
def test_flags_that_would_lose_something(tmp_path, arguments, cause):
    file = str(write_picture(tmp_path / "a.png"))
    result = CliRunner().invoke(cli, [file if word == "FILE" else word for word in arguments.split()])
    assert result.exit_code == 2 and cause in result.stderr
