"""Building, loading and failing with `neuron-native`, on the SDK's double.

Most tests share a build in which only the audio encoder is on Neuron, since it traces fastest.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from qwen25_omni_neuron import CompiledModelError, EngineError, InputError, Omni, compile_model
from qwen25_omni_neuron.backends.neuron import sdk as detection
from qwen25_omni_neuron.backends.ranks import group
from qwen25_omni_neuron.standin import write_standin
from support.builds import CONTEXT, TALKER_CONTEXT, user
from support.media import sound, write_wav
from support.native_double import installed

FLAGS = "--enable-saturate-infinity"
ENCODER_ONLY = {
    "tensor_parallel_size": 2,
    "dtype": "float32",
    "max_model_len": CONTEXT,
    "kv_cache_tokens": CONTEXT,
    "components": ["thinker", "audio"],
    "place": {"thinker": "cpu"},
    "buckets": {"audio": [1]},
    "compiler_flags": {"audio": FLAGS},
    "progress": False,
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standin") / "model"
    write_standin(folder, layers=1)
    return folder


@pytest.fixture(scope="module")
def built(checkpoint, tmp_path_factory):
    """Compiled with no back end named, on a machine with a chip and the native SDK."""
    with installed(tmp_path_factory.mktemp("sdk")) as sdk, pytest.MonkeyPatch.context() as patch:
        patch.setattr(detection, "devices", lambda: [Path("/dev/neuron0")])
        folder = compile_model(checkpoint, tmp_path_factory.mktemp("compiled"), **ENCODER_ONLY)
    assert sdk.events("refusal") == []
    return folder


@pytest.fixture
def folder(built, tmp_path):
    """A copy to spoil."""
    return shutil.copytree(built, tmp_path / "compiled")


@pytest.fixture
def sdk(tmp_path):
    with installed(tmp_path / "sdk") as sdk:
        yield sdk
    assert sdk.events("refusal") == []


def listen(omni, seed=0):
    return omni.generate(user({"type": "audio", "audio": sound(seed=seed)}), max_new_tokens=4)


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def ranks_of(sdk):
    return {start["rank"]: psutil.Process(start["pid"]) for start in sdk.events("start")}


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_installed_sdk_chooses_the_back_end_and_place_overrules_it(built):
    backends = {name: recipe["backend"] for name, recipe in manifest_of(built)["components"].items()}
    assert backends == {"thinker": "cpu", "audio": "neuron-native"}


def test_a_command_takes_its_chips_and_leaves_the_runtime_to_the_ranks(built, checkpoint, sdk, tmp_path):
    clip = write_wav(tmp_path / "clip.wav")
    command = [sys.executable, "-m", "qwen25_omni_neuron", "run", built, "--chips", "2", "--audio", clip]
    with subprocess.Popen(
        [*command, "--max-new-tokens", "4"],
        env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"},  # so the parent has the SDK imported
        stdout=subprocess.PIPE,
        text=True,
    ) as parent:
        printed = parent.stdout.read()
    assert parent.returncode == 0
    starts = sdk.events("start")
    assert sorted(start["core"] for start in starts) == [8, 9]
    assert parent.pid not in {start["pid"] for start in starts}
    assert sdk.events("miss") == [] and all(FLAGS in trace["flags"] for trace in sdk.events("trace"))

    settings = ENCODER_ONLY | {"backend": "cpu", "tensor_parallel_size": 1, "compiler_flags": None}
    with Omni.load(compile_model(checkpoint, tmp_path / "cpu", **settings), progress=False) as cpu:
        reply = cpu.generate(user({"type": "audio", "audio": str(clip)}), max_new_tokens=4)
    assert printed.strip() == reply.text.strip() != ""


@pytest.mark.parametrize("cores", [range(4), range(20, 24)], ids=["from 0", "as the host does"])
def test_a_container_gets_its_chip_however_it_counts_cores(built, sdk, monkeypatch, cores):
    monkeypatch.setattr(detection, "devices", lambda: [Path("/dev/neuron5")])
    sdk.order(cores=cores)
    with Omni.load(built, preload=True, progress=False):
        assert sorted(start["core"] for start in sdk.events("start")) == [*cores[:2]]


def test_a_disabled_barrier_is_refused_before_anything_starts(built, sdk, monkeypatch):
    monkeypatch.setenv("NEURON_RT_DISABLE_EXECUTION_BARRIER", "1")
    with pytest.raises(InputError, match=r"NEURON_RT_DISABLE_EXECUTION_BARRIER.*corrupt.*Unset it"):
        Omni.load(built, preload=True, progress=False)
    assert sdk.events("start") == []


def test_another_compiler_is_named_before_anything_starts(built, sdk):
    sdk.install("neuronx-cc", "2.30.1.0")
    with pytest.raises(CompiledModelError, match=r"neuronx-cc.*2\.29\.16866\.0.*2\.30\.1\.0.*--overwrite"):
        Omni.load(built, progress=False)
    assert sdk.events("start") == []


def test_a_changed_setting_of_the_compiler_is_named_before_anything_starts(built, sdk, monkeypatch):
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "1")
    with pytest.raises(CompiledModelError, match="NEURON_LOGICAL_NC_CONFIG"):
        Omni.load(built, progress=False)
    assert sdk.events("start") == []


def test_a_deleted_cache_entry_is_named_before_anything_starts(folder, sdk):
    entry = next(folder.rglob("*.neff"))
    entry.unlink()
    with pytest.raises(CompiledModelError, match=rf"{entry.name}.*qwen25-omni compile") as caught:
        Omni.load(folder, progress=False)
    assert caught.value.code == "damaged_build" and sdk.events("start") == []


def test_a_miss_is_reported_with_its_cause_and_writes_nothing_to_the_folder(built, sdk, monkeypatch, capsys):
    files = set(built.rglob("*"))
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn3")
    with Omni.load(built, progress=False) as omni:
        assert len(listen(omni).token_ids) == 4
        assert sdk.events("miss") and set(built.rglob("*")) == files
        assert re.search("audio graph is not in the compiler cache.*is now trn3", capsys.readouterr().err)

        sdk.order(out_of_memory=True)  # the SDK raises this only after the call has returned
        with pytest.raises(EngineError, match="out of memory"):
            listen(omni, seed=1)


@pytest.mark.parametrize(("fate", "said"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "stalled")])
def test_a_lost_rank_gives_an_error_and_ends_the_others(built, sdk, monkeypatch, capsys, fate, said):
    monkeypatch.setenv("NEURON_CC_FLAGS", "--verbose=info")  # in the key, so it must not reach the ranks
    with Omni.load(built, preload=True, progress=False) as omni:
        assert "NEURON_CC_FLAGS is ignored" in capsys.readouterr().err and sdk.events("miss") == []
        ranks = ranks_of(sdk)
        monkeypatch.setattr(group, "CALL_SECONDS", 0.5)
        ranks[1].send_signal(fate)
        with pytest.raises(EngineError, match=f"neuron-native rank {said} during audio") as caught:
            listen(omni)
        assert caught.value.code == "rank_died"
        assert all(map(has_ended, ranks.values()))


def test_a_plain_graph_that_fails_is_named_with_its_log(checkpoint, sdk, tmp_path):
    sdk.order(reject=["float32"])
    with pytest.raises(
        CompiledModelError, match=r"(?s)did not compile.*neuronx-cc failed.*audio=cpu"
    ) as caught:
        compile_model(checkpoint, tmp_path / "out", **ENCODER_ONLY, backend="neuron-native")
    assert "neuronx-cc failed" in Path(re.search(r"Its log is (\S+\.txt)", str(caught.value))[1]).read_text()


def test_a_bfloat16_build_stands_without_the_optional_graph_that_failed(checkpoint, sdk, tmp_path, capsys):
    """The double also sees each kind of network in bfloat16. The Talker stands in for the Thinker."""
    buckets = {
        "talker_prefill": [(128, TALKER_CONTEXT)],
        "talker_decode": [(1, TALKER_CONTEXT)],
        "talker_steps": [(1, 384)],
        "vision": [256],
        "audio": [1],
        "dit": [4],
        "dit_steps": [],
    }
    sdk.order(reject=["int32[384]"])
    folder = compile_model(
        checkpoint,
        tmp_path / "out",
        backend="neuron-native",
        tensor_parallel_size=1,
        speech_dtype="bfloat16",
        place={"thinker": "cpu"},
        max_model_len=CONTEXT,
        kv_cache_tokens=CONTEXT,
        max_num_seqs=1,
        buckets=buckets,
        progress=False,
    )
    warning = capsys.readouterr().err
    assert "optional talker graph steps_1x384 did not compile" in warning
    assert "neuronx-cc failed" in Path(re.search(r"The reason is in (\S+)\. ", warning)[1]).read_text()
    settings = manifest_of(folder)["settings"]
    assert (settings["dtype"], settings["buckets"]["talker_steps"]) == ("bfloat16", [])
