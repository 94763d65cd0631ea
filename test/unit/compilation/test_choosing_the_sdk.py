"""What the installed Neuron SDK decides. The native one is only metadata here, and compiles nothing."""

import json
import shutil
from pathlib import Path

import pytest

from qwen25_omni_neuron import CompiledModelError, InputError, Omni, compile_model
from qwen25_omni_neuron.backends.neuron import sdk as installed
from qwen25_omni_neuron.backends.neuron.compiler import native_flags
from qwen25_omni_neuron.backends.neuron_native import environment
from qwen25_omni_neuron.backends.neuron_native.backend import NativeBackend
from qwen25_omni_neuron.progress import Progress
from support.commands import follow
from support.native_double import Sdk

pytest_plugins = ["support.neuron_double.fixtures"]

OLD_BUILD = Path(__file__).parents[2] / "data" / "neuron-graphs-1"


@pytest.fixture
def native(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Sdk(tmp_path / "site").site)
    monkeypatch.setattr(NativeBackend, "compile", lambda _, spec, folder, *rest: (folder / "file").touch())


def old_build(tmp_path, **changes):
    folder = shutil.copytree(OLD_BUILD, tmp_path / "compiled")
    (folder / "graphs").mkdir()
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["settings"] |= changes
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def settings_of(folder):
    return json.loads((folder / "manifest.json").read_text())["settings"]


def test_with_a_device_the_native_sdk_is_the_default(native, standin, tmp_path, monkeypatch):
    monkeypatch.setattr(installed, "devices", lambda: ["neuron0"])
    settings = settings_of(compile_model(standin, tmp_path / "new", components="audio", progress=False))
    assert (settings["backend"], settings["tensor_parallel_size"]) == ("neuron-native", 4)


@pytest.mark.parametrize(
    ("built", "rebuilt"),
    [
        ({"place": {"dit": "cpu"}}, {"backend": "neuron-native", "place": {"dit": "cpu"}}),
        ({"backend": "cpu", "place": {"dit": "neuron"}}, {"place": {"dit": "neuron-native"}}),
    ],
)
def test_an_old_sdks_folder_gives_the_command_that_rebuilds_it(built, rebuilt, native, standin, tmp_path):
    folder = old_build(tmp_path, tensor_parallel_size=2, compiler_flags={"dit": "-O1"}, **built)
    before = settings_of(folder)
    with pytest.raises(InputError, match="Add --overwrite"):
        compile_model(standin, folder, progress=False)
    with pytest.raises(CompiledModelError, match="compiled for the neuron back end") as caught:
        Omni.load(folder, weights=standin, progress=False)
    follow(caught.value)
    after = settings_of(folder)
    assert before.pop("buckets").items() <= after["buckets"].items()
    assert (before | rebuilt).items() <= after.items()


def test_a_native_folder_is_refused_under_the_old_sdk(sdk, standin, tmp_path):
    folder = old_build(tmp_path, backend="neuron-native")
    with pytest.raises(CompiledModelError, match=r"rebuild it for neuron, .* --overwrite"):
        Omni.load(folder, weights=standin, progress=False)
    with pytest.raises(InputError, match=r"needs SDK 2\.33 or later.*--backend neuron\."):
        compile_model(standin, tmp_path / "new", backend="neuron-native")


def test_the_old_back_end_is_refused_under_the_native_sdk(native, standin, tmp_path):
    with pytest.raises(InputError, match=r"needs SDK 2\.31.*--backend neuron-native\."):
        compile_model(standin, tmp_path / "new", backend="neuron")
    with pytest.raises(InputError, match="cannot use both neuron and neuron-native"):
        compile_model(standin, tmp_path / "new", backend="neuron-native", place={"dit": "neuron"})


@pytest.mark.parametrize(
    ("given", "flags", "level"),
    [
        ("", "", "-O2"),
        ("--optlevel=1 --a", "--a", "-O1"),
        ('--b="c d" -O 3 --x-O1', "'--b=c d' --x-O1", "-O3"),
    ],
)
def test_flags_are_spelled_as_the_native_sdk_reads_them(given, flags, level):
    variables = native_flags(given)
    assert (variables["NEURON_CC_FLAGS"], variables["NEURON_COMPILER_OPT_LEVEL"]) == (flags, level)


@pytest.mark.parametrize(
    ("ranks", "chips", "visible", "cores"),
    [(4, None, "", "0,1,2,3"), (1, 2, "", "8"), (4, None, "2-3,8-11", "2,3,8,9"), (2, 1, "8-11", "8,9")],
)
def test_native_ranks_get_a_plain_list_of_cores(ranks, chips, visible, cores, monkeypatch, capsys):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", visible)
    assert environment.for_ranks(ranks, chips, Progress())["NEURON_RT_VISIBLE_CORES"] == cores
    assert ("is not applied" in capsys.readouterr().err) == bool(chips and visible)
