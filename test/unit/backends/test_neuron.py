"""The `neuron` back end, through the public surface, on the SDK's strict double."""

import importlib
import json
import os
import re
import shlex
import shutil
import sysconfig
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from qwen25_omni_neuron import Omni, compile_model
from qwen25_omni_neuron.backends.neuron import compiler
from qwen25_omni_neuron.backends.neuron.backend import NeuronBackend
from qwen25_omni_neuron.errors import CompiledModelError, EngineError, InputError
from support.builds import SMALL, user
from support.commands import follow
from support.measures import snr_db
from support.media import picture, write_picture, write_video, write_wav
from support.neuron_double import SDK_2_31, installed
from support.scoring import TOLERANCE

pytest_plugins = ["support.neuron_double.fixtures"]

OPTIONAL = {"talker_steps": [(1, 5122)], "thinker_scores": [(64, 1024)]}
NEURON = {**SMALL, "backend": "neuron", "buckets": SMALL["buckets"] | OPTIONAL}
THINKER_ALONE = {
    **NEURON,
    "components": ["thinker"],
    "buckets": {
        "thinker_prefill": [(64, 1024)],
        "thinker_decode": [(1, 1024), (4, 1024)],
        "thinker_scores": [],
    },
}
VISION = {"buckets": {**THINKER_ALONE["buckets"], "vision": [256, 1536]}}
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
        (ours,), (expected,) = (each.score(HELLO, ["It is about a parcel."]) for each in (neuron, omni))
        assert ours.logprob == pytest.approx(expected.logprob, abs=TOLERANCE)
    assert [load["world_size"] for load in sdk.events("load")] == [4] * 5
    assert sdk.compiled() == []


def test_each_graph_is_compiled_once_with_its_flags(whole):
    assert [build["world_size"] for build in whole.builds] == [4] * 5
    assert len(whole.graphs) == sum(map(len, NEURON["buckets"].values()))
    for graph in whole.graphs:
        assert [flag for flag in shlex.split(graph["flags"]) if not flag.startswith("--logfile")] == [
            "--lnc=2",
            "--target",
            "trn2",
            "--enable-saturate-infinity",
            "--enable-mixed-precision-accumulation",
            "--auto-cast=none",
            "--model-type=transformer",
            "-O1",
            "--tensorizer-options="
            "--enable-ccop-compute-overlap --cc-pipeline-tiling-factor=2 --vectorize-strided-dma",
            "--internal-hlo2tensorizer-options=--verify-hlo=true",
        ]


def test_the_decoders_are_laid_out_for_decoding_and_vision_comes_last(whole):
    assert [(build["tags"][0], build["priority"]) for build in whole.builds] == [
        ("decode_1x128", "decode_1x128"),
        ("chunks_1", None),
        ("decode_1x128", "decode_1x128"),
        ("blocks_2", None),
        ("patches_256", None),
    ]


def test_a_failed_weight_layout_is_left_out_with_a_warning(standin, sdk, omni, tmp_path, capsys):
    sdk.order(reject=["layout_opt"])
    compile_model(standin, tmp_path, **THINKER_ALONE)
    assert "weight layout of the thinker failed, so it is left out" in capsys.readouterr().err
    with Omni.load(tmp_path) as neuron:
        assert tokens(neuron) == tokens(omni)
    (log,) = re.findall(r"has no weight layout\. See (\S+)\.", capsys.readouterr().err)
    assert "NCC_EVRF007" in Path(log).read_text()
    compile_model(standin, tmp_path, progress=False)
    assert [build["priority"] for build in sdk.events("build")] == ["decode_1x1024", None]

    sdk.order()
    shutil.rmtree(Path(log).parent)  # the documented way to try again
    compile_model(standin, tmp_path, progress=False)
    assert sdk.events("build")[2]["priority"] == "decode_1x1024" and not Path(log).exists()


def test_the_weight_layout_can_be_turned_off(small, standin, sdk):
    follow(f"qwen25-omni compile {standin} {small} --no-weight-layout")
    follow(f"qwen25-omni compile {standin} {small}")
    assert [build["priority"] for build in sdk.events("build")] == [None]


def test_each_bucket_runs_once_at_load(whole, sdk):
    Omni.load(whole.folder, preload=True, progress=False).close()
    assert sorted(call["tag"] for call in sdk.events("first call")) == sorted(g["tag"] for g in whole.graphs)


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("crash", EngineError, "running thinker decode_4x1024.*status=1003"),
        ("nan", CompiledModelError, "thinker graph decode_4x1024 returns NaN.*--place thinker=cpu"),
    ],
)
def test_a_faulty_bucket_stops_the_load(fault, kind, message, small, sdk):
    sdk.order(faults={"decode_4x1024": fault})
    with pytest.raises(kind, match=message):
        Omni.load(small, progress=False)


@pytest.mark.parametrize("name", ["XLA_USE_BF16", "XLA_DOWNCAST_BF16"])
def test_a_variable_that_would_narrow_the_graphs_is_refused(name, standin, sdk, tmp_path):
    os.environ[name] = "1"
    with pytest.raises(InputError, match=f"{name} .*Unset it"):
        compile_model(standin, tmp_path, **THINKER_ALONE)
    assert sdk.compiled() == []


def test_all_components_take_their_default_bfloat16_weights(standin, sdk, tmp_path):
    buckets = {name: sizes[-1:] for name, sizes in SMALL["buckets"].items()}
    compile_model(standin, tmp_path, **{**NEURON, "dtype": None, "buckets": buckets})
    with Omni.load(tmp_path, preload=True, progress=False) as neuron:
        assert len(tokens(neuron)) == 3
    assert len(sdk.events("load")) == 5
    assert '"dtype": "bfloat16"' in (tmp_path / "manifest.json").read_text()


def failure_of(standin, folder, **settings):
    with pytest.raises(CompiledModelError) as caught:
        compile_model(standin, folder, **settings)
    assert caught.value.code == "compiler_failed"
    return str(caught.value)


def test_a_rejected_graph_is_named_and_can_be_placed_on_the_cpu(standin, sdk, omni, tmp_path):
    sdk.order(reject=["blocks_4"])
    message = failure_of(standin, tmp_path, **NEURON, components=["thinker", "talker", "dit"])
    assert re.match(r"The dit graph blocks_4 .*status 70", message)
    (log,) = re.findall(r"Its log is (\S+log-neuron-cc\.txt)", message)
    assert "NCC_EVRF007" in Path(log).read_text()

    before = sdk.compiled()
    follow(message.partition("on the host")[2])
    assert sdk.compiled() == before
    with Omni.load(tmp_path, progress=False) as mixed:
        assert_same_speech(mixed.generate(HELLO, **SPOKEN), omni.generate(HELLO, **SPOKEN))
    assert len(sdk.events("load")) == 2


def test_finished_components_work_after_a_failure_and_its_command_ends_the_build(
    standin, sdk, omni, tmp_path, capsys
):
    folder = tmp_path / "my build"
    sdk.order(reject=["patches_1536"])
    message = failure_of(standin, folder, **{**THINKER_ALONE, "components": ["thinker", "vision"]} | VISION)
    assert "--buckets vision=256\n" in message
    assert message.endswith("ready to use: thinker.")
    assert tokens_of(folder) == tokens(omni)
    assert "has not finished, so it lacks vision" in capsys.readouterr().err

    before, seen = len(sdk.compiled()), user({"type": "image", "image": picture()}, "What is this?")
    follow(message)
    assert sdk.compiled()[before:] == ["patches_256"]
    with Omni.load(folder, progress=False) as neuron:
        replies = [each.generate(seen, max_new_tokens=3).token_ids for each in (neuron, omni)]
    assert replies[0] == replies[1]


@pytest.mark.parametrize(
    ("rejected", "flags"),
    [
        (["decode_1x1024"], "--buckets thinker_decode=4x1024"),
        (["prefill_64x1024"], None),  # the only prefill
        (["decode_1x1024", "decode_4x1024"], None),
    ],
)
def test_only_a_bucket_that_can_be_spared_is_offered_for_leaving_out(rejected, flags, standin, sdk, tmp_path):
    sdk.order(reject=rejected)
    message = failure_of(standin, tmp_path, **THINKER_ALONE)
    assert re.findall(r"To go on without it: .* (--buckets .*)", message) == ([flags] if flags else [])


def test_a_failed_compile_takes_nothing_from_an_earlier_build(standin, sdk, tmp_path):
    compile_model(standin, tmp_path, **{**THINKER_ALONE, "components": ["thinker", "vision"]} | VISION)
    before = (tmp_path / "manifest.json").read_text()
    sdk.order(reject=["patches_512"])
    assert "ready to use" not in failure_of(standin, tmp_path, buckets={"vision": [512]}, progress=False)
    assert (tmp_path / "manifest.json").read_text() == before


def test_the_largest_vision_bucket_is_a_default_only_on_the_cpu(standin, sdk, tmp_path):
    def vision_buckets(folder, **settings):
        compile_model(standin, tmp_path / folder, components=["vision"], progress=False, **settings)
        return json.loads((tmp_path / folder / "manifest.json").read_text())["settings"]["buckets"]["vision"]

    assert vision_buckets("a", backend="cpu") == [1024, 4096, 8192, 16384]
    assert vision_buckets("b", backend="neuron", place={"vision": "cpu"}) == [1024, 4096, 8192, 16384]
    with mock.patch.object(NeuronBackend, "compile"):  # the double would spend minutes on these sizes
        assert vision_buckets("a", backend="neuron", overwrite=True) == [1024, 4096, 8192]
        assert vision_buckets("c", backend="neuron") == [1024, 4096, 8192]
        assert vision_buckets("c", buckets={"vision": [16384]}) == [16384]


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


def test_loading_needs_no_activated_environment(small, sdk, omni, monkeypatch):
    os.environ["PATH"] = os.defpath  # as under systemd
    monkeypatch.setitem(
        sysconfig._INSTALL_SCHEMES[sysconfig.get_default_scheme()], "scripts", str(sdk.scripts)
    )
    assert tokens_of(small) == tokens(omni)


@pytest.mark.parametrize(("devices", "target"), [([], "trn2"), (["neuron0"], None)])
def test_a_host_without_a_chip_compiles_for_trn2(devices, target, standin, sdk, tmp_path, monkeypatch):
    monkeypatch.setattr("qwen25_omni_neuron.backends.neuron.sdk.devices", lambda: devices)
    compile_model(standin, tmp_path, **THINKER_ALONE)
    assert sdk.events("import")[0]["environment"].get("NEURON_PLATFORM_TARGET_OVERRIDE") == target
