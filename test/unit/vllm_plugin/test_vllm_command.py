"""The command, up to the exec. Neither vLLM nor the SDK is here, so their presence is pretended."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

from qwen25_omni_neuron.cli.main import cli
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.vllm_plugin import cache, flags, launch
from support.native_double import install_native_torch_neuronx

PLUGIN = EntryPoint("omni", "qwen25_omni_neuron.vllm_plugin.plugin:register", "vllm.general_plugins")


def invoke(*arguments):
    result = CliRunner().invoke(cli, ["vllm", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def value(command, flag):
    assert command.count(flag) == 1
    return command[command.index(flag) + 1]


def compile_into(artifacts, **config):
    (artifacts / "neuron_config.json").write_text(json.dumps({"neuron_config": config}))
    with zipfile.ZipFile(artifacts / "model.pt", "w") as archive:
        archive.writestr("graph", "graph")


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-8])


@pytest.fixture
def versions(monkeypatch):
    installed = dict(launch.TESTED)
    monkeypatch.setattr(launch, "find_spec", lambda name: object())
    monkeypatch.setattr(launch.sdk, "installed_version", installed.get)
    monkeypatch.setattr(launch, "metadata", SimpleNamespace(entry_points=lambda group: [PLUGIN]))
    for name in (*launch.ENVIRONMENT, launch.ARTIFACTS, "VLLM_PLUGINS", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return installed


@pytest.fixture
def start(versions, standin, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setenv("PATH", "/usr/bin:/bin")  # as under systemd, with no environment activated
    monkeypatch.setattr(os, "execve", lambda *call: calls.append(call))

    def run(*arguments, model=standin):
        said = invoke(model, "--cache-dir", tmp_path / "cache", *arguments).output
        _, command, environment = calls.pop()
        artifacts = Path(environment[launch.ARTIFACTS])
        return SimpleNamespace(command=command, environment=environment, artifacts=artifacts, said=said)

    return run


def test_the_defaults(start, standin):
    started = start()
    command = started.command
    assert command[:4] == [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
    assert (Path(command[4]) / "config.json").is_file()
    assert value(command, "--served-model-name") == str(standin)
    assert (value(command, "--host"), value(command, "--tensor-parallel-size")) == ("127.0.0.1", "4")
    additional = json.loads(value(command, "--additional-config"))
    assert additional == {"override_neuron_config": {"on_device_sampling_config": None}}
    assert started.environment["VLLM_HOST_IP"] == "127.0.0.1"
    assert started.environment["VLLM_NO_USAGE_STATS"] == "1"
    assert "Warning" not in started.said


@pytest.mark.parametrize(
    "wide",
    [["--host", "0.0.0.0", "--"], ["--", "--host", "::"], ["--", "--hos=0.0.0.0"], ["--", "--host="]],
)
def test_a_host_beyond_loopback_needs_a_key_or_allow_anonymous(start, monkeypatch, wide):
    for keyless in (wide, [*wide, "--api-key="]):
        with pytest.raises(InputError, match=r"VLLM_API_KEY.*--allow-anonymous"):
            start(*keyless)
    assert "--allow-anonymous" not in start("--allow-anonymous", *wide).command
    assert "/invocations" in start(*wide, "--api-key", "key").said
    monkeypatch.setenv("VLLM_API_KEY", "key")
    assert "/invocations" in start(*wide).said


def test_the_server_finds_the_environments_programs_first(start):
    assert start().environment["PATH"] == f"{sysconfig.get_path('scripts')}:/usr/bin:/bin"


def test_the_users_flags_and_variables_win(start, monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.2")
    started = start("--tp", 1, "--", "-tp", 2, "--max_model_len=64", "--enable-prefix-caching")
    assert value(started.command, "--tensor-parallel-size") == "2"
    assert value(started.command, "--max-model-len") == "64"
    assert "--no-enable-prefix-caching" not in started.command
    assert started.environment["VLLM_HOST_IP"] == "127.0.0.2"


@pytest.mark.parametrize(
    "theirs",
    [
        ["--additional-config", '{"override_neuron_config": {"fused_qkv": true}}'],
        ["--additional_config.override_neuron_config.fused_qkv=true"],
    ],
)
def test_additional_config_keeps_cpu_sampling(theirs):
    (merged,) = flags.combine({}, theirs)["--additional-config"]
    overrides = json.loads(merged)["override_neuron_config"]
    assert overrides == {"on_device_sampling_config": None, "fused_qkv": True}


@pytest.mark.parametrize(
    "theirs", [["stray"], ["--config", "a"], ["--model=a"], ["--additional-config", "{"]]
)
def test_bad_flags_are_refused(theirs):
    with pytest.raises(InputError):
        flags.combine({}, theirs)


@pytest.mark.parametrize("theirs", ["--api-key a --api_key=b", "-tp 1 -tp 2", "--no-x --x", "--x --no-x"])
def test_a_flag_of_vllms_with_two_values_is_refused(theirs):
    with pytest.raises(InputError, match="more than once"):
        flags.combine({}, theirs.split())


def test_a_repeat_that_loses_nothing_is_passed_on():
    combined = flags.combine({}, ["--seed=1", "--seed=1", "--middleware=a", "--middleware=b"])
    assert flags.as_arguments(combined)[-6:] == ["--seed", "1", "--middleware", "a", "--middleware", "b"]


def test_a_restart_reuses_the_artifacts_unless_they_are_half_written(start):
    artifacts = start().artifacts
    compile_into(artifacts)
    assert start("--port", 8001, "--", "--api-key", "key", "-tp", 4).artifacts == artifacts
    cut_short(artifacts / "model.pt")
    assert start().artifacts == artifacts
    assert not any(artifacts.iterdir())


def test_sharded_weights_must_all_be_whole(tmp_path):
    compile_into(tmp_path, save_sharded_checkpoint=True, tp_degree=2)
    (tmp_path / "weights").mkdir()
    for rank in range(2):
        assert not cache.is_whole(tmp_path)
        shard = tmp_path / f"weights/tp{rank}_sharded_checkpoint.safetensors"
        save_file({"weight": torch.ones(8)}, shard)
    assert cache.is_whole(tmp_path)
    cut_short(shard)
    assert not cache.is_whole(tmp_path)


def test_a_second_start_waits_for_the_compile(tmp_path, monkeypatch):
    artifacts, said = tmp_path / "artifacts", []
    monkeypatch.setattr(cache, "time", SimpleNamespace(sleep=lambda _: compile_into(artifacts)))
    with cache.claimed(artifacts, said.append), cache.claimed(artifacts, said.append):
        assert [line.split()[0] for line in said] == ["Compiling", "Another", "Reusing"]


def test_every_change_gets_its_own_artifacts(start, versions, standin, tmp_path):
    seen = [start(), start("--", "--max-num-seqs", 2), start("--", "--a-future-flag")]
    versions["neuronx-cc"] = "2.99"
    seen.append(start())
    tuned = shutil.copytree(standin, tmp_path / "tuned")
    seen.append(start(model=tuned))
    shard = next(tuned.glob("*.safetensors"))
    before = shard.stat()
    shard.write_bytes(shard.read_bytes()[:-2] + b"\1\1")
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    seen.append(start(model=tuned))
    assert len({each.artifacts for each in seen}) == len(seen)


def test_warnings(start, versions, monkeypatch, tmp_path):
    versions["vllm-neuron"] = "0.5.3"
    versions.update({"neuronx-cc": "2.27.1.0", "islpy": "2026.2.2"})
    monkeypatch.setenv(launch.ARTIFACTS, str(tmp_path))
    started = start()
    assert "vllm-neuron 0.5.3 is untested" in started.said
    assert "pip install islpy==2026.1" in started.said
    assert f"{launch.ARTIFACTS} is ignored" in started.said
    assert started.artifacts != tmp_path


def test_a_missing_piece_is_named(start, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "neuron")
    with pytest.raises(InputError, match="VLLM_PLUGINS leaves out omni"):
        start()
    monkeypatch.setattr(launch, "find_spec", lambda name: None if name == "vllm_neuron" else object())
    with pytest.raises(InputError, match="lacks vllm-neuron"):
        start()


def test_the_native_back_end_is_refused(start, tmp_path, monkeypatch):
    install_native_torch_neuronx(tmp_path / "site", monkeypatch)
    with pytest.raises(
        InputError, match=r"needs Neuron SDK 2\.31.*native.*fresh virtual environment.*\[vllm\]"
    ):
        start()


def test_the_printed_command_finds_the_environments_programs_first(standin, tmp_path):
    assignments, _, _ = invoke(standin, "--prepare-only", tmp_path).stdout.partition(sys.executable)
    shell = ["/bin/sh", "-c", f"{assignments} printenv PATH"]
    path = subprocess.check_output(shell, env={"PATH": "/usr/bin:/bin"}, text=True)
    assert path == f"{sysconfig.get_path('scripts')}:/usr/bin:/bin\n"


def test_prepare_only_prints_a_command_for_the_shell(standin, tmp_path):
    view = tmp_path / "it's a $view"
    command = shlex.split(invoke(standin, "--prepare-only", view, "--tp", 3).stdout)
    assert value(command, "serve") == str(view)
    assert value(command, "--tensor-parallel-size") == "3"
    assert (view / "config.json").is_file()
