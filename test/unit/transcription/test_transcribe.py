import asyncio
import io
import json
import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest
import soundfile

from qwen25_omni_neuron import AsyncOmni, InputError
from qwen25_omni_neuron.cli.main import main
from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.transcription.formats import formatted, task_for
from qwen25_omni_neuron.transcription.journal import Journal
from support.files import tracks_bytes
from support.media import sound, write_wav
from support.spying import graph_calls

RATE = 16000


def bursts(count):
    """Short sounds, 2 s apart."""
    return np.concatenate([np.pad(sound(0.2, seed=seed), (0, 9 * RATE // 5)) for seed in range(count)])


def test_every_kind_of_source_gives_the_same_transcript(omni, tmp_path):
    path = write_wav(tmp_path / "clip.wav", 0.2, 8000)
    samples = {"array": soundfile.read(path, dtype="float32")[0], "sampling_rate": 8000}
    sources = (path, path.read_bytes(), io.BytesIO(path.read_bytes()), samples)
    (text,) = {omni.transcribe(source).text for source in sources}
    assert text


@pytest.mark.parametrize("audio", [None, 3, b"junk", "no-such-file.wav", np.zeros(0), np.full(9, np.nan)])
def test_bad_audio_is_refused(omni, audio):
    with pytest.raises(InputError, match="audio"):
        omni.transcribe(audio)


def test_pieces_fill_the_slots_and_keep_their_order(omni):
    running = []
    with graph_calls(omni, "thinker", before=lambda *_: running.append(omni.engine.health().running)):
        transcript = omni.transcribe(bursts(6), subtitles=True)
    assert [round(each.start) for each in transcript.segments] == [0, 2, 4, 6, 8, 10]
    assert max(running) == omni.engine.info().slots
    assert "6 of 6 pieces" in transcript.warnings[0]


@pytest.mark.slow
def test_asyncio_gives_the_same_and_shows_progress(compiled, omni, capsys):
    async def transcribe():
        async with await AsyncOmni.load(compiled) as loaded:
            return await loaded.transcribe(bursts(3), subtitles=True)

    assert asyncio.run(transcribe()).segments == omni.transcribe(bursts(3), subtitles=True).segments
    assert "Transcribing (3 pieces)" in capsys.readouterr().err


@pytest.mark.slow
def test_a_long_recording_takes_little_memory_and_only_its_sound_is_heard(omni, tmp_path):
    samples = np.random.default_rng(0).normal(0, 0.001, 1200 * RATE).astype(np.float32)
    samples[1000 * RATE : 1001 * RATE] += sound()
    soundfile.write(tmp_path / "long.wav", samples, RATE)
    omni.transcribe(sound(0.2))  # loads the encoder
    tracemalloc.start()
    try:
        with patch.object(limits, "MAX_AUDIO_SECONDS", 35):  # the limit of a conversation does not apply
            transcript = omni.transcribe(tmp_path / "long.wav")
        assert tracemalloc.get_traced_memory()[1] < samples.nbytes / 3
    finally:
        tracemalloc.stop()
    (segment,) = transcript.segments
    assert (segment.start, segment.end, transcript.duration) == pytest.approx((1000, 1001, 1200), abs=0.11)
    assert len(transcript.replies) == 1


def command(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(["transcribe", *map(str, arguments)])
    return ending.value.code


@pytest.mark.slow
def test_the_command_writes_the_format_of_the_files_ending_or_prints(compiled, omni, tmp_path, capsys):
    path = write_wav(tmp_path / "clip.wav", 0.3)
    assert command(compiled, path, "-o", tmp_path / "clip.srt", "--language", "de") == 0
    expected = omni.transcribe(path, subtitles=True, language="de")
    assert (tmp_path / "clip.srt").read_text("utf-8") == expected.srt()
    assert command(compiled, path, "--translate", "--format", "verbose_json") == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["text"] == omni.transcribe(path, translate=True).text
    assert "Transcribing (1 piece)" in printed.err and "Warning: The transcript is cut" in printed.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--language=xx"], "'xx'"), (["-o", "no/such.srt"], "Cannot write"), (["-o", "a.wav"], "itself")],
)
def test_the_command_refuses_before_it_loads(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert command("no-such-folder", "a.wav", *flags) == 2
    assert message in capsys.readouterr().err


def test_other_tracks_are_warned_of_and_can_be_chosen(omni):
    default, chosen = omni.transcribe(tracks_bytes(1)), omni.transcribe(tracks_bytes(0), audio_track=2)
    assert chosen.text == default.text != omni.transcribe(tracks_bytes(1), audio_track=1).text
    assert "3 sound tracks" in default.warnings[0] and chosen.warnings == default.warnings[1:]


def test_an_interrupted_command_keeps_its_pieces_and_resumes(compiled, tmp_path, capsys):
    soundfile.write(path := tmp_path / "a.wav", bursts(3), RATE)
    (out := tmp_path / "a.srt").write_text("older")
    add, added = Journal.add, []

    def add_two_and_stop(*arguments):
        added.append(add(*arguments))
        if len(added) == 2:
            raise KeyboardInterrupt

    with patch.object(Journal, "add", add_two_and_stop):
        assert command(compiled, path, "-o", out) == 130
        assert out.read_text() == "older" and "a.srt.partial.jsonl" in capsys.readouterr().err
        assert command(compiled, path, "-o", out) == 0
    assert len(added) == 3 and sorted(tmp_path.iterdir()) == [out, path]
    assert command(compiled, path, "--format", "srt") == 0
    assert out.read_text("utf-8") == capsys.readouterr().out


def test_a_journal_serves_only_the_same_sound_task_and_model_and_outlives_a_cut_line(omni, tmp_path):
    task, path, clip = task_for("verbose_json"), tmp_path / "journal", sound(0.2)
    path.write_text('{"start": 0.0, "en')
    first = omni.run_transcription(clip, task, Journal(path, "model", task))
    with graph_calls(omni, "thinker") as calls:
        again = omni.run_transcription(clip, task, Journal(path, "model", task))
    assert not calls and formatted(again, "verbose_json") == formatted(first, "verbose_json")
    assert Journal(path, "model", task).find(clip) and not Journal(path, "model", task).find(clip / 2)
    assert not Journal(path, "another", task).find(clip)
    assert not Journal(path, "model", task_for("verbose_json", language="de")).find(clip)
