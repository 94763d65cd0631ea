"""The commands, as a user types them."""

import json
import subprocess
import sys
import wave
from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pytest

from qwen25_omni_neuron.cli.main import main
from qwen25_omni_neuron.engine.outputs import Reply
from support.builds import user
from support.files import tracks_bytes
from support.media import write_picture, write_video, write_wav


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.delenv("QWEN25_OMNI_DEBUG", raising=False)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ending.value.code, out=out, err=err)

    return run


def the_error(result, status=2):
    assert (result.status, result.out) == (status, "")
    assert result.err.count("Error") == 1
    assert "Traceback" not in result.err
    return result.err.splitlines()[-1]


def test_from_nothing_to_a_reply_with_progress_kept_off_standard_output(command, omni, tmp_path):
    written = command("standin", "model")
    assert (written.status, written.out) == (0, "model\n")
    assert "noise" in written.err

    built = command("compile", "model", "out", "--backend", "cpu", "--tp", 1, "--dtype", "float32")
    assert (built.status, built.out) == (0, f"{tmp_path / 'out'}\n")
    assert "Compiling thinker" in built.err

    answered = command("run", "out", "--prompt", "Hi", "--system", "Be brief.", "--max-new-tokens", 5)
    expected = omni.generate([{"role": "system", "content": "Be brief."}, *user("Hi")], max_new_tokens=5)
    assert (answered.status, answered.out) == (0, f"{expected.text}\n")
    assert "Loading thinker" in answered.err


def test_a_warning_names_the_flag_that_ends_it(command, compiled, tmp_path):
    (path := tmp_path / "a.mkv").write_bytes(tracks_bytes(0))
    assert "Set --audio-track" in command("run", compiled, "--audio", path, "--max-new-tokens=1").err
    assert "track" not in command("count", compiled, "--audio", path, "--audio-track=2").err
    assert command("count", compiled, "--prompt", "Hi", "--audio-track=2").status == 2


def test_the_flag_for_a_videos_sound_has_three_states(command, compiled, tmp_path):
    video = write_video(tmp_path / "a.mp4", sound_seconds=1)
    flags = ([], ["--use-audio-in-video"], ["--no-use-audio-in-video"])
    counts = [json.loads(command("count", compiled, "--video", video, "--json", *each).out) for each in flags]
    assert [bool(each["items"][0]["audio_tokens"]) for each in counts] == [True, True, False]


def test_json_and_the_wav_hold_what_python_gets(command, compiled, omni, tmp_path):
    media = {
        "image": write_picture(tmp_path / "a.png"),
        "audio": write_wav(tmp_path / "a.wav"),
        "video": write_video(tmp_path / "a.mp4", sound_seconds=1),
    }
    options = {"max_new_tokens": 4, "max_speech_tokens": 6, "seed": 3, "temperature": 0.7, "top_k": 9}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in {**media, **options}.items()]
    result = command("run", compiled, "--prompt", "What?", "--speak", "out.wav", "--json", *flags)
    items = [{"type": kind, kind: str(path)} for kind, path in media.items()]
    expected = omni.generate(user(*items, "What?"), voice="Chelsie", **options)

    printed = json.loads(result.out)
    assert result.status == 0
    assert set(printed) == {field.name for field in fields(Reply)} - {"audio"}
    assert (printed["token_ids"], printed["codes"]) == (expected.token_ids, expected.codes)
    assert printed["usage"]["total_tokens"] == expected.usage.total_tokens
    assert printed["usage"]["prompt_tokens_details"]["audio_tokens"] > 40  # the clip's and the video's
    with wave.open("out.wav") as wav:
        assert wav.getparams()[:4] == (1, 2, 24000, 5 * 480)
        samples = np.frombuffer(wav.readframes(wav.getnframes()), "<i2")
    np.testing.assert_allclose(samples / 32767, expected.audio, atol=1 / 32767)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], ["--prompt"]),
        (["--image", "absent.png"], ["absent.png"]),
        (["--audio", "notes.txt"], ["notes.txt"]),
        (["--prompt", "Hi", "--speak", "a.wav", "--voice", "Nobody"], ["Nobody", "Chelsie", "Ethan"]),
        (
            ["--prompt", "7" * 1100],
            ["The prompt has 1,1", "--max-model-len is 1,024", "larger --max-model-len."],
        ),
        (["--prompt", "Hi", "--top-p", 2], ["Error: --top-p must", "0 to 1"]),
        (["--prompt", "Hi", "--top-logprobs", 2], ["Error: --top-logprobs needs --logprobs."]),
        (["--prompt", "Hi", "--temperature", -1], ["Error: --temperature must"]),
        (["--prompt", "Hi", "--max-new-tokens", 2000], ["lower --max-new-tokens to", "--max-model-len is"]),
        (
            ["--prompt", "Hi", "--max-new-tokens", 2, "--max-speech-tokens", 2, "--voice", "Ethan"],
            ["--speak"],
        ),
    ],
)
def test_a_bad_request_gets_one_message(command, compiled, tmp_path, flags, words):
    (tmp_path / "notes.txt").write_text("Not a sound.")
    message = the_error(command("run", compiled, *flags))
    assert all(word in message for word in words), message
    assert not (tmp_path / "a.wav").exists()


@pytest.mark.parametrize("target", ["absent/a.wav", "notes.txt/a.wav", "."])
def test_an_unwritable_wav_is_refused_before_the_model_loads(command, compiled, tmp_path, target):
    (tmp_path / "notes.txt").touch()
    limits = ["--max-new-tokens", 2, "--max-speech-tokens", 2]
    result = command("run", compiled, "--prompt", "Hi", "--speak", target, *limits)
    assert f"Cannot write {target}" in the_error(result)
    assert "Loading" not in result.err


def test_a_missing_or_wrong_folder_gets_one_message(command, standin, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert "no checkpoint folder" in the_error(command("compile", tmp_path / "absent", "out"))
    assert "'llama'" in the_error(command("compile", tmp_path, "out"))
    assert "new or empty folder" in the_error(command("compile", standin, tmp_path))
    assert "new or empty folder" in the_error(command("standin", tmp_path))
    assert "qwen25-omni compile" in the_error(command("run", "absent", "--prompt", "Hi"))
    assert "not a compiled folder" in the_error(command("run", standin, "--prompt", "Hi"), status=3)
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("compile MODEL out --tp 0", "Error: --tensor-parallel-size must"),
        ("compile MODEL out --place dit=gpu", "Unknown back end 'gpu'"),
        ("count MODEL --prompt Hi --max-new-tokens 0", "Error: --max-new-tokens must"),
        ("bench MODEL --speech-seconds 0", "Error: --speech-seconds must"),
        ("standin out --layers 0", "Error: --layers must"),
        ("compile data/top_k/max_model_len out", "data/top_k/max_model_len"),
    ],
)
def test_an_error_names_the_flag_and_leaves_the_users_text_alone(command, standin, arguments, words):
    assert words in the_error(command(*(standin if word == "MODEL" else word for word in arguments.split())))


def test_help_does_not_import_torch():
    arguments = [sys.executable, "-X", "importtime", "-m", "qwen25_omni_neuron", "run", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--speak" in result.stdout
    assert "click" in imported
    assert "torch" not in imported
