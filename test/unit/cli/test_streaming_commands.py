"""`run --speak -`, `speak` and `chat`."""

import io
import wave

import av
import numpy as np
import pytest
import soundfile

from qwen25_omni_neuron import Omni
from qwen25_omni_neuron.cli.main import main
from support.builds import user
from support.media import write_picture

SHORT = ["--max-new-tokens", "4", "--max-speech-tokens", "40", "--seed", "0"]
OPTIONS = {"max_new_tokens": 4, "max_speech_tokens": 40, "seed": 0}


def command(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, arguments)))
    return stopped.value.code


def samples(data):
    with wave.open(io.BytesIO(data)) as wav:
        assert (wav.getframerate(), wav.getnchannels()) == (24000, 1)
        return np.frombuffer(wav.readframes(10**6), "<i2")


def test_piped_speech_is_alone_on_standard_output(compiled, omni, capsysbinary):
    assert command("run", compiled, "--prompt", "Hi", "--speak", "-", *SHORT) == 0
    output = capsysbinary.readouterr()
    *_, expected = omni.stream(user("Hi"), voice="Chelsie", **OPTIONS)
    assert np.array_equal(samples(output.out), (expected.audio * 32767).round())
    assert expected.text.encode() in output.err


@pytest.mark.slow
def test_speak_writes_a_file_by_its_ending_or_streams(compiled, omni, tmp_path, monkeypatch, capsysbinary):
    options = {"voice": "Ethan", "max_speech_tokens": 9, "speech_quality": "fast", "seed": 0}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert command("speak", compiled, "Hi", "-o", tmp_path / "hi.flac", *flags) == 0
    with av.open(tmp_path / "hi.flac") as file:
        saved = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    assert np.array_equal(saved, (omni.speak("Hi", **options).audio * 32767).round())
    assert b"reached --max-speech-tokens" in capsysbinary.readouterr().err

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
    assert command("speak", compiled, "-", "-o", "-", *flags) == 0
    *_, expected = omni.stream_speech("Hi", **options)
    piped = capsysbinary.readouterr()
    assert np.array_equal(samples(piped.out), (expected.audio * 32767).round())
    assert b"reached --max-speech-tokens" in piped.err

    assert command("speak", compiled, "Hi", "-o", "-", "--format=flac", *flags) == 0
    flac, _ = soundfile.read(io.BytesIO(capsysbinary.readouterr().out), dtype="int16")
    assert np.array_equal(flac, (expected.audio * 32767).round())

    for output in (tmp_path / "hi.txt", tmp_path / "nowhere" / "hi.wav"):
        assert command("speak", compiled, "Hi", "-o", output) == 2


def test_chat_keeps_turns_and_attachments_and_survives_mistakes(compiled, tmp_path, monkeypatch, capsys):
    picture = write_picture(tmp_path / "my picture.png")
    (tmp_path / "broken.png").write_text("no picture")
    lines = [
        "/image nowhere.png",
        f"/image {tmp_path}/broken.png",
        "Look",
        f"/image '{picture}'",
        "What is it?",
        "More",
        "/reset",
        "Anew",
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    asked, stream = [], Omni.stream
    monkeypatch.setattr(
        Omni,
        "stream",
        lambda self, messages, **options: asked.append(messages) or stream(self, messages, **options),
    )

    assert command("chat", compiled, "--speak", tmp_path / "all.wav", *SHORT) == 0
    output = capsys.readouterr()
    assert [len(messages) for messages in asked] == [1, 1, 3, 1]
    assert [part["type"] for part in asked[2][0]["content"]] == ["image", "text"]
    assert output.out.startswith(asked[2][1]["content"] + "\n")
    assert "no file nowhere.png" in output.err
    assert "broken.png" in output.err.split("Error")[2]
    assert len(samples((tmp_path / "all.wav").read_bytes())) == 3 * 39 * 480
