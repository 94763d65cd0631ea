"""Compiling resumes, inherits its settings, and never spoils a finished build."""

import errno
import itertools
import json
import multiprocessing
import os
import re
import shutil
import signal
import sys

import pytest
import torch

from qwen25_omni_neuron import compile_model
from qwen25_omni_neuron.backends.cpu.backend import CpuBackend
from qwen25_omni_neuron.backends.neuron import sdk
from qwen25_omni_neuron.cli.main import main
from qwen25_omni_neuron.compilation.folder import LOCK, CompiledFolder
from qwen25_omni_neuron.compilation.recipes import CATALOG
from qwen25_omni_neuron.components.settings import COMPONENTS
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.errors import CompiledModelError, InputError
from qwen25_omni_neuron.progress import Progress
from support.builds import SMALL
from support.cuda_double import installed_gpu

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

FORK = multiprocessing.get_context("fork")
TWO = {**SMALL, "components": ["vision", "audio"]}
NEW_AUDIO = {"buckets": {"audio": [3]}, "progress": False}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def finished(compiled, out):
    return shutil.copytree(compiled, out)


@pytest.fixture
def built(capsys):
    """Compiles, and returns the components that it did not find up to date."""

    def compile_and_list(model, out, **options):
        capsys.readouterr()
        compile_model(model, out, **{**options, "progress": True})
        return re.findall(r"Compiling (\w+) for \w+: done", capsys.readouterr().err)

    return compile_and_list


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.name != LOCK)
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in paths}


def forked(work):
    def child():
        torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            work()
        except InputError as error:
            sys.exit(2 if error.code == "cannot_write" and "No space left" in str(error) else 1)

    process = FORK.Process(target=child)
    process.start()
    return process


def status(process):
    process.join()
    return process.exitcode


def writes(event, arguments):
    return event == "open" and arguments[2] & os.O_CREAT


def changes(event, arguments):
    return writes(event, arguments) or event in ("os.mkdir", "os.rename", "os.rmdir")


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("again", [False, True], ids=["first", "recompile"])
@pytest.mark.parametrize(
    ("counts", "fault", "ending"),
    [(changes, kill, -signal.SIGKILL), (writes, no_space, 2)],
    ids=["kill", "full"],
)
def test_a_compile_stopped_at_any_step_resumes(again, counts, fault, ending, standin, tmp_path, built):
    options = NEW_AUDIO if again else TWO
    start, whole = tmp_path / "start", tmp_path / "whole"
    start.mkdir()
    if again:
        compile_model(standin, start, **TWO)
    compile_model(standin, shutil.copytree(start, whole), **options)
    needed = {folder.name for folder in whole.glob("graphs/*")}

    def stop_at(step, out):
        steps = itertools.count()

        def watch(event, arguments):
            if counts(event, arguments) and str(out) in str(arguments[0]) and next(steps) == step:
                fault()

        sys.addaudithook(watch)
        compile_model(standin, out, **options)

    rebuilt = set()
    for step in itertools.count():
        out = shutil.copytree(start, tmp_path / f"out{step}")
        if (ended := status(forked(lambda: stop_at(step, out)))) == 0:  # noqa: B023
            break
        assert ended == ending
        if again or (out / "manifest.json").exists():
            settings = Model(out, Progress(False)).settings
            assert settings.buckets.audio in ((1, 2), (3,))
            assert settings.components in [("vision", "audio")] + [("audio",)] * (not again)
        else:
            with pytest.raises(CompiledModelError, match=r"has not finished|not a compiled folder"):
                Model(out, Progress(False))
        missing = {name.split("-")[0] for name in needed if not (out / "graphs" / name).exists()}
        remembered = {} if (out / "unfinished.json").exists() else options
        assert set(built(standin, out, **remembered)) == missing
        assert contents(out) == contents(whole)
        rebuilt.add(len(missing))
    assert rebuilt >= ({1} if again else {1, 2}) | ({0} if fault is kill else set())


def test_a_full_disk_that_a_compiler_reports_as_its_own_failure_is_named(standin, out, monkeypatch):
    def fail(*_):
        raise RuntimeError("PytorchStreamWriter failed writing file")

    usage = shutil.disk_usage(standin)._replace(free=0)
    monkeypatch.setattr(CpuBackend, "compile", fail)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="No space left"):
        compile_model(standin, out, **TWO)
    assert not list(out.glob("graphs/*"))


def test_leftovers_of_a_stopped_compile_neither_block_nor_stay(standin, out):
    out.mkdir()
    (out / "unfinished.json.partial").write_text("{")
    compile_model(standin, out, **TWO)
    (out / "graphs" / "dit.partial").mkdir()
    compile_model(standin, out, progress=False)
    assert not list(out.rglob("*.partial"))


def test_a_second_compile_waits_for_the_first_and_builds_on_it(standin, out, built, monkeypatch):
    begun, waiting = FORK.Event(), FORK.Event()
    write, say = CompiledFolder.write, Progress.say

    def pause(folder, *what):
        begun.set()
        assert waiting.wait(30)
        write(folder, *what)

    def first():
        CompiledFolder.write = pause
        compile_model(standin, out, **TWO)

    def listen(progress, message):
        say(progress, message)
        if "Another compile" in message:
            waiting.set()

    process = forked(first)
    assert begun.wait(30)
    monkeypatch.setattr(Progress, "say", listen)
    assert built(standin, out, **NEW_AUDIO) == ["audio"]
    assert status(process) == 0
    assert list(manifest(out)["components"]) == ["vision", "audio"]


@pytest.mark.parametrize(
    ("change", "stale"),
    [
        ({}, []),
        ({"buckets": {"vision": [512]}}, ["vision"]),
        ({"max_num_seqs": 2}, ["thinker", "talker"]),
        ({"max_model_len": 512}, ["thinker", "talker"]),
        ({"speech_dtype": "bfloat16"}, ["dit"]),
        ({"dtype": "bfloat16"}, ["thinker", "audio", "talker", "vision"]),
        ({"tensor_parallel_size": 2}, ["thinker", "audio", "talker", "dit", "vision"]),
    ],
    ids=str,
)
def test_only_what_a_setting_shapes_is_rebuilt_and_the_rest_is_inherited(
    change, stale, standin, finished, built
):
    before = manifest(finished)["settings"]
    assert built(standin, finished, **change) == stale
    after = manifest(finished)["settings"]
    default = (
        {"kv_cache_tokens": 32768}
        if change.keys() & {"max_num_seqs", "max_model_len", "dtype", "tensor_parallel_size"}
        else {}
    )
    assert {**after, "buckets": None} == {**before, **change, **default, "buckets": None}
    assert after["buckets"]["audio"] == [1, 2]
    assert len(list(finished.glob("graphs/*"))) == len(COMPONENTS)


def test_new_graph_versions_and_damaged_files_are_rebuilt(standin, finished, built, monkeypatch):
    monkeypatch.setattr(CATALOG["dit"], "graph_version", 999)
    next(finished.glob("graphs/audio-*/graphs.json")).write_text("")
    assert built(standin, finished) == ["audio", "dit"]


def test_a_component_that_was_left_out_comes_back_for_free(standin, finished, built):
    assert built(standin, finished, components=["thinker"]) == []
    assert list(manifest(finished)["components"]) == ["thinker"]
    assert built(standin, finished, components=COMPONENTS) == []


def test_the_default_back_end_follows_the_machine_and_then_the_folder(standin, out, monkeypatch, capsys):
    monkeypatch.setattr(sdk, "devices", list)
    compile_model(standin, out, components=["audio"])
    assert "no Neuron device" in capsys.readouterr().err

    monkeypatch.setattr(sdk, "devices", lambda: ["neuron0"])
    monkeypatch.setattr(sdk, "installed_version", lambda _: None)
    assert manifest(compile_model(standin, out))["settings"]["backend"] == "cpu"
    with pytest.raises(InputError, match="neuronx-cc is not installed"):
        compile_model(standin, out.with_name("new"))
    assert not out.with_name("new").exists()


def test_another_back_ends_build_is_replaced_only_with_overwrite(standin, finished):
    foreign = manifest(finished)
    foreign["settings"] |= {"backend": "neuron", "tensor_parallel_size": 4}
    (finished / "manifest.json").write_text(json.dumps(foreign))
    before = contents(finished)
    with pytest.raises(InputError, match=r"backend was neuron and is now cpu.*--overwrite"):
        compile_model(standin, finished, backend="cpu")
    assert contents(finished) == before
    settings = manifest(compile_model(standin, finished, backend="cpu", overwrite=True))["settings"]
    assert (settings["backend"], settings["tensor_parallel_size"]) == ("cpu", 1)


@pytest.mark.parametrize(
    ("first", "other", "stored"), [("cpu", "cuda", (4, "float32")), ("cuda", "cpu", (16, "bfloat16"))]
)
def test_a_folder_keeps_its_slots_and_speech_precision_on_any_back_end(
    standin, tmp_path, first, other, stored
):
    def compiled_with(**options):
        settings = manifest(compile_model(standin, tmp_path, progress=False, **options))["settings"]
        return settings["backend"], settings["max_num_seqs"], settings["speech_dtype"]

    with installed_gpu():
        assert compiled_with(backend=first, components=["audio"]) == (first, *stored)
        assert compiled_with(backend=other, overwrite=True) == (other, *stored)
        assert compiled_with() == compiled_with(overwrite=True) == (other, *stored)


def test_a_damaged_manifest_is_replaced_only_with_overwrite(standin, finished, built):
    (finished / "manifest.json").write_text("{")
    with pytest.raises(CompiledModelError, match="--overwrite"):
        compile_model(standin, finished)
    assert built(standin, finished, **SMALL, overwrite=True) == []


def test_a_folder_of_other_things_is_left_alone(standin, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="new or empty folder"):
        compile_model(standin, tmp_path, **TWO, overwrite=True)
    assert list(tmp_path.iterdir()) == [tmp_path / "notes.txt"]


def test_a_revision_is_pinned_until_another_is_given(standin, out, tmp_path, monkeypatch, built):
    commits = {"v1": "a" * 40, "main": "b" * 40}
    for commit in commits.values():
        (tmp_path / commit).symlink_to(standin)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda _, revision, allow_patterns: tmp_path / commits.get(revision or "main", revision),
    )
    compile_model("local/stand-in", out, **TWO, revision="v1")
    compile_model("local/stand-in", out)
    assert Model(out, Progress(False)).checkpoint.commit == commits["v1"]
    assert built("local/stand-in", out, revision="main") == []
    assert manifest(out)["checkpoint"] == {"name": "local/stand-in", "path": None, "commit": commits["main"]}


def command(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(["compile", *map(str, arguments)])
    return ending.value.code


def test_flags_become_settings_and_merge_with_the_folders(standin, out):
    flags = "--backend cpu --components audio,dit --place dit=cpu --buckets audio=3,1 --compiler-flags -O2"
    assert command(standin, out, *flags.split(), "--compiler-flags", "dit=-O1 --model-type=generic") == 0
    assert command(standin, out, "--buckets", "thinker_decode=1x8192", "--compiler-flags", "audio=") == 0
    settings = manifest(out)["settings"]
    assert settings["components"] == ["audio", "dit"]
    assert (settings["buckets"]["audio"], settings["buckets"]["thinker_decode"]) == ([1, 3], [[1, 8192]])
    assert settings["compiler_flags"] == {
        **dict.fromkeys(["thinker", "vision", "talker"], "-O2"),
        "dit": "-O1 --model-type=generic",
    }


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--components", "thinker,ears", "ears"),
        ("--place", "dit", "NAME=VALUE"),
        ("--place", "dit=gpu", "gpu"),
        ("--buckets", "dit=two", "dit=2,8"),
        ("--buckets", "thinker_decode=4", "pairs"),
        ("--compiler-flags", "ears=-O1", "ears"),
        ("--revision", "main", "is a folder"),
    ],
)
def test_a_bad_flag_is_named_and_writes_nothing(flag, value, message, standin, out, capsys):
    assert command(standin, out, "--backend", "cpu", flag, value) == 2
    assert message in capsys.readouterr().err
    assert not out.exists()


def test_progress_counts_one_graph_in_the_singular(standin, out, capsys):
    compile_model(standin, out, **{**TWO, "buckets": {"audio": [3], "vision": [64, 256]}, "progress": True})
    assert re.findall(r"\((\d graphs?)\)", capsys.readouterr().err) == ["1 graph", "2 graphs"]
