"""Each example, run as a script on the stand-in."""

import ast
import json
import runpy
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

from qwen25_omni_neuron.backends.neuron import sdk

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        patch.setattr(sdk, "devices", list)  # so that a trn2 runs these on cpu too
        return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    run("make_media", folder)
    return folder


@pytest.fixture
def ask(standin, folder, capsys):
    def reply_of(name, argument):
        reply = run(name, standin, folder / "compiled", argument)["reply"]
        assert reply.text
        assert capsys.readouterr().out == reply.text + "\n"
        return reply

    return reply_of


def media_tokens(reply):
    details = reply.usage.prompt_tokens_details
    return details.image_tokens, details.audio_tokens, details.video_tokens


def test_text(ask):
    reply = ask("text", "Why is the sky blue?")
    assert media_tokens(reply) == (0, 0, 0)
    assert reply.audio is None


def test_image(ask, folder):
    assert media_tokens(ask("image", folder / "picture.png")) == (224 * 168 // 28**2, 0, 0)


def test_audio(ask, folder):
    assert media_tokens(ask("audio", folder / "sound.wav")) == (0, 2 * 25, 0)


def test_video(ask, folder):
    image, audio, video = media_tokens(ask("video", folder / "video.mp4"))
    assert image == 0
    assert audio == pytest.approx(2 * 25, abs=2)  # AAC pads the track
    assert video > 0


def test_speech(ask, folder):
    reply = ask("speech", folder / "hello.wav")
    with wave.open(str(folder / "hello.wav")) as wav:
        assert (wav.getnchannels(), wav.getframerate()) == (1, 24000)
        samples = np.frombuffer(wav.readframes(wav.getnframes()), "<i2")
    assert len(samples) == 480 * len(reply.codes)
    assert samples.any()
    np.testing.assert_allclose(samples / 32767, reply.audio, atol=1 / 32767)


def test_tools(ask):
    assert json.loads(ask("tools", "I am off to Oslo.").text) in (
        {"wear_a_coat": True},
        {"wear_a_coat": False},
    )


def test_concurrent_requests(standin, folder, capsys):
    names = run("concurrent_requests", standin, folder / "compiled", "Why?", "Where do ducks sleep?")
    short, long = names["results"]
    assert short.usage.prompt_tokens < long.usage.prompt_tokens
    assert [each.usage.prompt_tokens for each in names["replies"]] == [
        each.usage.prompt_tokens for each in (short, long)
    ]
    assert capsys.readouterr().out == "".join(f"{each.text}\n" for each in (short, long, *names["replies"]))


def test_examples_use_the_public_surface_only():
    nodes = [node for path in EXAMPLES.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if name.startswith("qwen25")} == {"qwen25_omni_neuron"}
    assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_")]
