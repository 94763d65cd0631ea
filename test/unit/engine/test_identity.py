"""What tells one model from another, for work that is resumed."""

import os
import shutil
from contextlib import closing

import pytest
import torch

from qwen25_omni_neuron.checkpoint import digests
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.progress import Progress
from support.saved_forms import editing


def identities(compiled, **options):
    with closing(Model(compiled, Progress(False), **options)) as model:
        return model.identity(), model.identity(speech=True)


def flip_a_bit(path):
    """Changes the last byte, and keeps the size and the modification time."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def copy(standin, tmp_path):
    return shutil.copytree(standin, tmp_path / "copy", copy_function=shutil.copy)


def test_the_identity_follows_what_the_files_hold_and_not_their_place(compiled, copy):
    seen = [identities(compiled)]
    assert identities(compiled, weights=copy) == seen[0]
    flip_a_bit(min(copy.glob("*.safetensors")))
    seen.append(identities(compiled, weights=copy))
    with editing(copy / "chat_template.json") as saved:
        saved["chat_template"] += "Well,"
    seen.append(identities(compiled, weights=copy))
    assert len({each for pair in seen for each in pair}) == 6


def test_precision_counts_and_the_size_of_the_build_does_not(build, compiled, standin):
    text, speech = identities(compiled)
    assert identities(build(standin, dtype="bfloat16"))[0] != text
    other_text, other_speech = identities(build(standin, speech_dtype="bfloat16", tensor_parallel_size=2))
    assert other_text == text and other_speech != speech


def test_voices_count_only_for_speech(compiled, copy):
    text, speech = identities(compiled)
    voices = torch.load(copy / "spk_dict.pt")
    torch.save(voices | {"Ethan": voices["Chelsie"]}, copy / "spk_dict.pt")
    other_text, other_speech = identities(compiled, weights=copy)
    assert other_text == text and other_speech != speech


def test_a_large_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    reads, read, file = [], digests._read_digest, tmp_path / "shard"
    monkeypatch.setattr(digests, "_read_digest", lambda path: reads.append(path) or read(path))
    monkeypatch.setattr(digests, "LARGE_BYTES", 4)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    file.write_bytes(b"weights")
    first, written = digests.file_digest(file), file.stat().st_ctime_ns
    assert digests.file_digest(file) == first and len(reads) == 1
    while file.stat().st_ctime_ns == written:  # the file system's clock is coarse
        file.chmod(0o600)
    flip_a_bit(file)
    second = digests.file_digest(file)
    assert second != first
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # no cache can be written there
    assert digests.file_digest(file) == second
