"""The `neuron` back end, through the public surface, on the SDK's strict double."""

import importlib
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from qwen25_omni_neuron import Omni, compile_model
from qwen25_omni_neuron.backends.neuron import compiler
from qwen25_omni_neuron.errors import CompiledModelError, EngineError, InputError
from support.builds import SMALL, user
from support.measures import snr_db
from support.media import write_picture, write_video, write_wav
from support.neuron_double import SDK_2_31, installed

pytest_plugins = ["support.neuron_double.fixtures"]

NEURON = {**SMALL, "backend": "neuron"}
THINKER_ALONE = {
    **NEURON,
    "components": ["thinker"],
    "buckets": {"thinker_prefill": [(64, 1024)], "thinker_decode": [(1, 1024), (4, 1024)]},
}
SPOKEN = {"voice": "Ethan", "seed": 1, "speech_temperature": 0, "max_new_tokens": 6, "max_speech_tokens": 30}
HELLO = user("Say something.")


@pytest.fixture(scope="module")
def whole(tmp_path_factory, standin):
    with installed(tmp_path_factory.mktemp("sdk")) as sdk:
        folder = compile_model(standin, tmp_path_factory.mktemp("whole"), **NEURON)
        return SimpleNamespace(folder=folder, builds=sdk.events("build"), graphs=sdk.events("compile"))


@pytest.fixture(scope="module")
def thinker_alone(tmp_path_factory, standin):
    with installed(tmp_path_factory.mktemp("sdk")):
        return compile_model(standin, tmp_path_factory.mktemp("thinker"), **THINKER_ALONE)


@pytest.fixture
def small(thinker_alone, tmp_path):
    """A Thinker that another process compiled, in a folder that the test may change."""
    return shutil.copytree(thinker_alone, tmp_path / "copy")


def tokens(omni):
    return omni.generate(HELLO, max_new_tokens=3).token_ids


def tokens_of(folder, **options):
    with Omni.load(folder, progress=False, **options) as omni:
        return tokens(omni)


def assert_same_speech(actual, expected):
    assert (actual.token_ids, actual.codes) == (expected.token_ids, expected.codes)
    assert len(actual.codes) > 24  # more than two DiT blocks
    assert snr_db(actual.audio, expected.audio) >= 60


def test_the_whole_pipeline_equals_the_cpu_back_end(whole, sdk, omni, tmp_path):
    messages = user(
        {"type": "image", "image": str(write_picture(tmp_path / "a.png", 196, 140))},
        {"type": "audio", "audio": str(write_wav(tmp_path / "a.wav", 4.53))},
        {"type": "video", "video": str(write_video(tmp_path / "a.mp4", 4.0, sound_seconds=2.2))},
        "What is all this?",
    )
    with Omni.load(whole.folder, progress=False) as neuron:
        for conversation in (messages, HELLO):
            options = {**SPOKEN, "use_audio_in_video": True}
            assert_same_speech(
                neuron.generate(conversation, **options), omni.generate(conversation, **options)
            )
    assert [load["world_size"] for load in sdk.events("load")] == [4] * 5
    assert sdk.compiled() == []


def test_each_graph_is_compiled_once_with_its_flags(whole):
    assert [build["world_size"] for build in whole.builds] == [4] * 5
    assert len(whole.graphs) == sum(map(len, SMALL["buckets"].values()))
    for graph in whole.graphs:
        level = "-O2" if graph["tag"].startswith("decode") else "-O1"
        flags = [flag for flag in graph["flags"].split() if not flag.startswith("--logfile")]
        assert set(flags) == {
            "--target=trn2",
            "--lnc=2",
            "--auto-cast=none",
            "--model-type=transformer",
            level,
        }


def test_all_components_take_their_default_bfloat16_weights(standin, sdk, tmp_path):
    buckets = {name: sizes[-1:] for name, sizes in SMALL["buckets"].items()}
    compile_model(standin, tmp_path, **{**NEURON, "dtype": None, "buckets": buckets})
    with Omni.load(tmp_path, preload=True, progress=False) as neuron:
        assert len(tokens(neuron)) == 3
    assert len(sdk.events("load")) == 5
    assert '"dtype": "bfloat16"' in (tmp_path / "manifest.json").read_text()


def test_a_rejected_graph_is_named_and_can_be_placed_on_the_cpu(standin, sdk, omni, tmp_path):
    sdk.order(reject=["blocks_4"])
    with pytest.raises(
        CompiledModelError, match=r"dit graph blocks_4 .*status 70.*--place dit=cpu"
    ) as caught:
        compile_model(standin, tmp_path, **NEURON, components=["thinker", "talker", "dit"])
    assert caught.value.code == "compiler_failed"
    (log,) = re.findall(r"Its log is (\S+log-neuron-cc\.txt)", str(caught.value))
    assert "NCC_EVRF007" in Path(log).read_text()

    before = sdk.compiled()
    compile_model(standin, tmp_path, place={"dit": "cpu"}, progress=False)
    assert sdk.compiled() == before
    with Omni.load(tmp_path, progress=False) as mixed:
        assert_same_speech(mixed.generate(HELLO, **SPOKEN), omni.generate(HELLO, **SPOKEN))
    assert len(sdk.events("load")) == 2


@pytest.mark.parametrize("package", SDK_2_31)
@pytest.mark.parametrize("problem", ["placeholder", "not installed"])
def test_a_placeholder_or_missing_package_is_named_with_its_cure(package, problem, standin, sdk, tmp_path):
    sdk.uninstall(package)
    if problem == "placeholder":
        sdk.install(package, "0.0.1" if package == "neuronx-distributed" else "1.0", placeholder=True)
    with pytest.raises(InputError, match=f"{package} .*{problem}.*pip install.*--backend cpu") as caught:
        compile_model(standin, tmp_path, **THINKER_ALONE)
    assert caught.value.code == "sdk_missing"


def test_the_sdk_writes_nothing_to_standard_output(standin, sdk, tmp_path, capsys):
    compile_model(standin, tmp_path, **THINKER_ALONE)
    assert capsys.readouterr().out == ""


def test_loading_never_compiles_but_nxd_needs_the_compilers_package(small, sdk, omni):
    assert tokens_of(small) == tokens(omni)
    assert sdk.compiled() == []
    sdk.uninstall("neuronx-cc")
    with pytest.raises(EngineError, match=r"No module named 'neuronxcc'.*pip install"):
        tokens_of(small)
    sdk.uninstall("torch-neuronx")
    with pytest.raises(InputError, match="torch-neuronx is not installed"):
        tokens_of(small)


def test_a_model_that_nxd_cannot_restore_never_runs(small, sdk):
    sdk.order(fail_restore=True)
    with pytest.warns(UserWarning), pytest.raises(CompiledModelError, match=r"model\.pt cannot be used"):
        tokens_of(small)


def test_a_failure_of_the_runtime_points_to_doctor(small, sdk):
    os.environ["NEURON_RT_NUM_CORES"] = "2"
    with pytest.raises(EngineError, match=r"loading thinker: 4 cores are needed.*doctor"):
        tokens_of(small)


@pytest.mark.parametrize(
    ("own", "chips", "cores", "communicator"),
    [
        ({}, None, "0-3", "localhost:62182"),
        ({}, 2, "8-11", "localhost:62190"),
        ({}, "1", "4-7", "localhost:62186"),
        ({"NEURON_RT_VISIBLE_CORES": "12-15"}, None, "12-15", "localhost:62194"),
        ({"NEURON_RT_ROOT_COMM_ID": "localhost:5000"}, [1], "4-7", "localhost:5000"),
        ({"NEURON_RT_NUM_CORES": "4"}, None, None, None),
    ],
)
def test_cores_and_port_are_set_before_the_import(own, chips, cores, communicator, small, sdk):
    os.environ.update(own)
    Omni.load(small, chips=chips, progress=False).close()
    (seen,) = [event["environment"] for event in sdk.events("import")]
    assert seen.items() >= {**own, "NEURON_LOGICAL_NC_CONFIG": "2"}.items()
    assert (seen.get("NEURON_RT_VISIBLE_CORES"), seen.get("NEURON_RT_ROOT_COMM_ID")) == (cores, communicator)


@pytest.mark.parametrize(("imported", "cause"), [(False, "settings win"), (True, "already imported")])
def test_chips_that_cannot_be_applied_give_a_warning(imported, cause, small, sdk, capsys, recwarn):
    os.environ.update(NEURON_RT_VISIBLE_CORES="0-3", NEURON_LOGICAL_NC_CONFIG="2")
    if imported:
        importlib.import_module("torch_neuronx")
    Omni.load(small, chips=1).close()
    assert os.environ["NEURON_RT_VISIBLE_CORES"] == "0-3"
    assert cause in capsys.readouterr().err + "".join(str(warning.message) for warning in recwarn)


@pytest.mark.parametrize("chips", ["0-1", "x", "2-1", -1, [], "", 1.5])
def test_wrong_chips_are_refused_before_the_import(chips, small, sdk):
    with pytest.raises(InputError):
        tokens_of(small, chips=chips)
    assert sdk.events("import") == []


def test_too_few_visible_cores_are_refused(small, sdk):
    os.environ["NEURON_RT_VISIBLE_CORES"] = "0,1"
    with pytest.raises(InputError, match="needs 4 cores, but NEURON_RT_VISIBLE_CORES is 0,1"):
        tokens_of(small)


def test_a_process_has_one_world_size(small, standin, sdk, omni, tmp_path):
    compile_model(standin, tmp_path / "two", **THINKER_ALONE, tensor_parallel_size=2)
    assert tokens_of(tmp_path / "two") == tokens(omni)
    with pytest.raises(InputError, match="at TP=2, so TP=4 needs a new process"):
        tokens_of(small)
    sdk.restart()
    assert tokens_of(small) == tokens(omni)


@pytest.mark.parametrize("package", SDK_2_31)
def test_another_sdk_is_named_at_load_and_needs_overwrite(package, small, standin, sdk):
    sdk.install(package, "2.99.0")
    with pytest.raises(
        CompiledModelError, match=f"{package} was {SDK_2_31[package]} and is now 2.99.0.*--overwrite"
    ):
        tokens_of(small)
    with pytest.raises(InputError, match="overwrite"):
        compile_model(standin, small, progress=False)
    assert sdk.compiled() == []
    compile_model(standin, small, overwrite=True, progress=False)
    assert len(sdk.compiled()) == 3
    Omni.load(small, progress=False).close()


def test_a_changed_flag_is_named_at_load_and_rebuilt(small, standin, sdk):
    compile_model(standin, small, progress=False)
    assert sdk.compiled() == []
    os.environ["NEURON_LOGICAL_NC_CONFIG"] = "1"
    with pytest.raises(CompiledModelError, match=r"--lnc=2.* is now .*--lnc=1"):
        tokens_of(small)
    compile_model(standin, small, progress=False)
    assert len(sdk.compiled()) == 3
    Omni.load(small, progress=False).close()


@pytest.mark.parametrize("level", ["-O3", "--optlevel=3", "--optlevel 3"])
def test_the_users_flags_replace_ours(level, small, standin, sdk):
    compile_model(standin, small, compiler_flags=f"{level} --model-type=generic", progress=False)
    chosen = [re.findall(r"-O\d|--optlevel|--model-type\S+", each["flags"]) for each in sdk.events("compile")]
    assert chosen == [["-O3", "--model-type=generic"]] * 3


@pytest.mark.parametrize(
    ("free_gib", "cpus", "workers"), [(4, 64, 1), (50, 64, 2), (999, 64, 3), (999, 2, 2)]
)
def test_workers_are_bounded_by_memory(free_gib, cpus, workers, standin, sdk, tmp_path, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=free_gib << 30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(compiler, "memory_bytes", lambda: 2000 << 30)
    monkeypatch.setattr(os, "cpu_count", lambda: cpus)
    compile_model(standin, tmp_path, **THINKER_ALONE)
    assert [build["max_workers"] for build in sdk.events("build")] == [workers]
