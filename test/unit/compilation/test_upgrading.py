"""Folders that were compiled with version 1 of the graphs. No cache length in them is a multiple of 128."""

import json
import shutil
from pathlib import Path

import pytest

from qwen25_omni_neuron import CompiledModelError, Omni, compile_model
from qwen25_omni_neuron.compilation import memory
from qwen25_omni_neuron.components.buckets import format_sizes
from support.builds import user
from support.commands import follow
from support.measures import snr_db
from support.media import picture, sound

pytest_plugins = ["support.neuron_double.fixtures"]

DATA = Path(__file__).parents[2] / "data"


def assert_right_reply(folder, omni, **loading):
    messages = user({"type": "image", "image": picture()}, {"type": "audio", "audio": sound()}, "Hello")
    options = {
        "voice": "Ethan",
        "seed": 0,
        "max_new_tokens": 4,
        "max_speech_tokens": 6,
        "speech_quality": "fast",
    }
    with Omni.load(folder, progress=False, **loading) as loaded:
        reply, expected = (
            each.generate(messages, speech_temperature=0, **options) for each in (loaded, omni)
        )
    assert (reply.token_ids, reply.codes) == (expected.token_ids, expected.codes)
    assert snr_db(reply.audio, expected.audio) >= 60


def settings_of(folder):
    return json.loads((folder / "manifest.json").read_text())["settings"]


def test_a_cpu_folder_loads_as_it_is(standin, omni):
    assert_right_reply(DATA / "cpu-graphs-1", omni, weights=standin)


def test_its_buckets_are_still_accepted_as_flags(standin, tmp_path):
    buckets = settings_of(DATA / "cpu-graphs-1")["buckets"]
    flags = " ".join(f"--buckets {kind}={format_sizes(sizes)}" for kind, sizes in buckets.items())
    follow(
        f"qwen25-omni compile {standin} {tmp_path} --backend cpu --max-model-len 300 --max-num-seqs 2 {flags}"
    )
    assert buckets.items() <= settings_of(tmp_path)["buckets"].items()


@pytest.fixture
def neuron_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "MOST_DEFAULT_TOKENS", 1024)  # the double copies the cache at every call
    folder = shutil.copytree(DATA / "neuron-graphs-1", tmp_path / "compiled")
    (folder / "graphs").mkdir()  # stale graphs are never read, so only their manifest is kept
    return folder


def test_a_neuron_folder_is_stale_and_its_command_rebuilds_it(neuron_folder, standin, omni, sdk):
    before = settings_of(neuron_folder)
    with pytest.raises(
        CompiledModelError, match=r"built by another release of this package\. Rebuild"
    ) as caught:
        Omni.load(neuron_folder, weights=standin, progress=False)
    assert caught.value.code == "stale_build"
    follow(caught.value)
    after = settings_of(neuron_folder)
    assert before.pop("buckets").items() <= after["buckets"].items()
    assert before.items() <= after.items() and after["kv_cache_tokens"] == 1024
    assert_right_reply(neuron_folder, omni)


def test_what_a_failed_rebuild_finished_can_be_used(neuron_folder, standin, omni, sdk):
    sdk.order(reject=["chunks_1"])
    with pytest.raises(CompiledModelError, match=r"ready to use: thinker\."):
        compile_model(standin, neuron_folder, progress=False)
    with Omni.load(neuron_folder, progress=False) as loaded:
        reply, expected = (each.generate(user("Hi"), max_new_tokens=3) for each in (loaded, omni))
        assert reply.token_ids == expected.token_ids
        with pytest.raises(CompiledModelError, match="If it failed, do what its error said"):
            loaded.generate(user("Hi"), voice="Ethan", max_new_tokens=3)
