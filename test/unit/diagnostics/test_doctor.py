"""`doctor` on fake machines: a sound trn2 or GPU host, and then one fault at a time."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from qwen25_omni_neuron.backends.catalog import BACKENDS
from qwen25_omni_neuron.backends.neuron import sdk
from qwen25_omni_neuron.cli.main import main
from qwen25_omni_neuron.diagnostics.doctor import examine, gpu, probes, releases
from qwen25_omni_neuron.errors import InputError
from support.native_double import SDK_2_34, install_native_torch_neuronx

FAKE_TORCH = Path(__file__).parents[2] / "support" / "fake_torch.py"
H100 = {"cuda": "12.8", "capability": (9, 0), "free_gb": 84, "total_gb": 85}
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)."
NO_KERNELS = "CUDA error: no kernel image is available for execution on the device\nFor debugging ..."


def chip(number, *pids, gib=96):
    processes = [{"pid": pid, "command": "python"} for pid in pids]
    return {"neuron_device": number, "nc_count": 4, "memory_size": gib << 30, "neuron_processes": processes}


class Machine:
    def __init__(self, root):
        self.root, self.memory_gib, self.disk_gib, self.python = root, 120, 500, "3.12.3"
        self.packages = {
            "neuronx-cc": "2.26.6360.0+6f180f47",
            "islpy": "2026.1",
            "torch-neuronx": "2.9.0.2.15.32035",
            "neuronx-distributed": "0.19.28492",
            "torch": "2.9.1",
            "transformers": "4.57.6",
        }
        self.write("dev/neuron0", "")
        self.write("sys/module/neuron/version", "2.29.0.0\n")
        self.tool("dpkg-query", "installed 2.33.10.0-abc123")
        self.lists([chip(0), chip(1)])
        self.write("python/torch.py", FAKE_TORCH.read_text())
        self.torch_sees(cuda=None)

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def remove(self, path):
        (self.root / path).unlink()

    def tool(self, name, answer, status=0, folder="bin"):
        self.write(f"{folder}/{name}", f"#!/bin/sh\nprintf %s {shlex.quote(answer)}\nexit {status}\n")
        (self.root / folder / name).chmod(0o755)

    def lists(self, answer, status=0):
        text = answer if isinstance(answer, str) else json.dumps(answer)
        self.tool("neuron-ls", text, status, "opt/aws/neuron/bin")

    def torch_sees(self, **changes):
        self.write(
            "python/gpu.json", json.dumps(H100 | {"start_error": None, "kernel_error": None} | changes)
        )


@pytest.fixture
def machine(tmp_path, monkeypatch):
    fake = Machine(tmp_path)
    for name in [name for name in os.environ if name.startswith(("NEURON_", "XLA_", "CUDA_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "python"), prepend=os.pathsep)
    monkeypatch.setattr(probes, "ROOT", tmp_path)
    monkeypatch.setattr(sdk, "devices", lambda: sorted(tmp_path.glob("dev/neuron*")))
    monkeypatch.setattr(sdk, "installed_version", fake.packages.get)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=fake.memory_gib << 30))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=fake.disk_gib << 30))
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.39"))  # Ubuntu 24.04's
    monkeypatch.setattr(platform, "python_version", lambda: fake.python)
    return fake


@pytest.fixture
def new_image(machine, tmp_path, monkeypatch):
    """The versions that AWS lists for SDK 2.34."""
    install_native_torch_neuronx(tmp_path / "site", monkeypatch)
    machine.packages.clear()
    machine.packages.update(SDK_2_34, torch="2.14.0+cpu", transformers="5.27.1")
    machine.python = "3.14.0"
    machine.write("sys/module/neuron/version", "2.32.6.0\n")
    machine.tool("dpkg-query", "installed 2.36.0.0-abc123")
    return machine


@pytest.fixture
def gpu_host(machine):
    """An H100, and nothing of Neuron's."""
    for path in (
        "dev/neuron0",
        "sys/module/neuron/version",
        "bin/dpkg-query",
        "opt/aws/neuron/bin/neuron-ls",
    ):
        machine.remove(path)
    machine.packages.clear()
    machine.write("dev/nvidia0", "")
    machine.torch_sees()
    return machine


def assert_finds(status, words, count=1):
    faults = [finding for finding in examine().findings if finding.status != "ok"]
    assert [fault.status for fault in faults] == [status] * count
    assert all(fault.cure and words in f"{fault.detail} {fault.cure}" for fault in faults)


def doctor(capsys, *flags):
    with pytest.raises(SystemExit) as stop:
        main(["doctor", *flags])
    return stop.value.code, capsys.readouterr().out


def test_a_sound_machine_passes_and_is_left_alone(machine, capsys):
    before = dict(os.environ)
    status, out = doctor(capsys, "--json")
    report = json.loads(out)
    assert (status, report["ok"]) == (0, True)
    assert {finding["status"] for finding in report["findings"]} == {"ok"}
    assert "8 of 8 are on free chips" in out
    assert dict(os.environ) == before


def test_only_a_problem_fails_the_command(machine, capsys):
    machine.memory_gib = 30
    assert doctor(capsys)[0] == 0
    machine.packages["torch-neuronx"] = "1.0"
    status, out = doctor(capsys)
    assert status == 1
    assert "'.[neuron]'" in out
    assert out.endswith("1 problem.\n")


NEARLY_FULL = {"max": str(64 << 30), "stat": f"file {3 << 30}\nanon {60 << 30}"}
FAULTS = {
    "--backend cpu": ("problem", lambda m: m.remove("dev/neuron0")),
    "aws-neuronx-dkms": ("warning", lambda m: m.write("sys/module/neuron/version", "2.9.4.0")),
    "on the host": ("warning", lambda m: m.remove("sys/module/neuron/version")),
    "placeholder": ("problem", lambda m: m.packages.update({"neuronx-distributed": "0.0.1"})),
    "not installed": ("problem", lambda m: m.packages.pop("torch-neuronx")),
    "cannot compile": ("warning", lambda m: m.packages.pop("neuronx-cc")),
    "torch==2.9.*": ("problem", lambda m: m.packages.update(torch="2.14.0")),
    "==4.57.*": ("warning", lambda m: m.packages.update(transformers="5.27.1")),
    "3.11 to 3.13": ("problem", lambda m: setattr(m, "python", "3.14.0")),
    "not a version": ("problem", lambda m: m.packages.update(torch="unknown")),
    "==2.26.6360.0": ("warning", lambda m: m.packages.update({"neuronx-cc": "2.27.1.0"})),
    "==2026.1": ("warning", lambda m: m.packages.update(islpy="2026.2.2")),
    "aws-neuronx-tools": ("warning", lambda m: m.remove("opt/aws/neuron/bin/neuron-ls")),
    "neuron-ls failed": ("warning", lambda m: m.lists([chip(0)], status=1)),
    "process 77": ("problem", lambda m: m.lists([chip(0, 77)])),
    "--chips 1": ("warning", lambda m: m.lists({"devices": [chip(0, 77), chip(1)]})),
    "no Trainium2": ("problem", lambda m: m.lists([chip(0, gib=32)])),
    "8.0 GiB": ("problem", lambda m: m.write("sys/fs/cgroup/memory.max", str(8 << 30))),
    "4.0 GiB": (
        "problem",
        lambda m: [m.write(f"sys/fs/cgroup/memory.{name}", text) for name, text in NEARLY_FULL.items()],
    ),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_named_with_its_cure(machine, words):
    status, plant = FAULTS[words]
    plant(machine)
    assert_finds(status, words)


def test_a_compiler_that_crashes_with_its_islpy_is_a_problem_and_stops_only_a_compile(machine):
    machine.packages.update({"neuronx-cc": "2.27.1.0+abc123", "islpy": "2026.2.1"})
    (problem,) = [finding for finding in examine().findings if finding.status == "problem"]
    assert "NCC_ISMP902" in problem.detail
    assert "pip install islpy==2026.1" in problem.cure
    with pytest.raises(InputError, match=r"NCC_ISMP902.*pip install islpy==2026\.1"):
        sdk.versions(compiling=True)
    assert sdk.versions(compiling=False)["neuronx-cc"] == "2.27.1.0+abc123"


NATIVE_FAULTS = {
    "where SDK 2.33 has 2.31.7.0": ("warning", lambda m: m.write("sys/module/neuron/version", "2.29.0.0")),
    "aws-neuronx-collectives": ("warning", lambda m: m.tool("dpkg-query", "installed 2.35.30.0")),
    "3.12 to 3.14": ("problem", lambda m: setattr(m, "python", "3.11.9")),
    "placeholder": ("problem", lambda m: m.packages.update({"neuronx-cc": "1.0"})),
    "not installed": ("problem", lambda m: m.packages.pop("neuronx-cc")),
    "'.[neuron-native]'": ("problem", lambda m: m.packages.pop("nki")),
    ">=2.28": ("warning", lambda m: m.packages.update({"neuronx-cc": "2.26.6360.0"})),
    "torch==2.14.*": ("problem", lambda m: m.packages.update(torch="2.13.0")),
    "belongs to SDK 2.31": ("warning", lambda m: m.packages.update({"neuronx-distributed": "0.19.28492"})),
}


@pytest.mark.parametrize("words", NATIVE_FAULTS)
def test_a_new_image_is_sound_and_a_fault_in_it_is_named(new_image, words):
    assert {finding.status for finding in examine().findings} == {"ok"}
    status, plant = NATIVE_FAULTS[words]
    plant(new_image)
    assert_finds(status, words)


@pytest.mark.parametrize(
    ("image", "device", "name"),
    [("machine", True, "neuron"), ("new_image", True, "neuron-native"), ("new_image", False, "cpu")],
)
def test_the_default_back_end_is_the_one_that_compile_takes(request, image, device, name):
    fake = request.getfixturevalue(image)
    if not device:
        fake.remove("dev/neuron0")
    assert examine().findings[0].detail.startswith(f"The default is {name},")
    assert next(each for each, backend in BACKENDS.items() if backend.suits_machine()) == name


@pytest.mark.parametrize(
    ("driver", "python", "extra"),
    [
        ("2.32.6.0", "3.12.3", "neuron-native"),
        ("2.32.6.0", "3.11.9", "neuron"),
        ("2.29.0.0", "3.12.3", "neuron"),
        ("2.29.0.0", "3.14.0", "neuron-native"),
    ],
)
def test_with_no_sdk_the_cure_is_the_one_that_suits_the_host(machine, driver, python, extra):
    del machine.packages["torch-neuronx"]
    machine.write("sys/module/neuron/version", driver)
    machine.python = python
    (missing,) = [finding for finding in examine().findings if finding.check == "torch-neuronx"]
    assert f"'.[{extra}]'" in missing.cure


@pytest.mark.parametrize(("needed", "faults"), [("2.4", 0), ("2.39", 0), ("2.43", 1)])
def test_a_wheel_that_needs_a_newer_c_library_is_a_problem(new_image, needed, faults):
    new_image.write(
        "site/torch_neuronx/_C.cpython-314.so", f"\0GLIBC_2.2.5\0GLIBC_{needed}\0GLIBCXX_3.4.32\0"
    )
    (info,) = new_image.root.glob("site/*.dist-info")
    (info / "RECORD").write_text("torch_neuronx/_C.cpython-314.so,,\n")
    assert_finds("problem", "image's own environment", count=faults)


def test_a_fresh_environment_on_ubuntu_24_is_warned_before_it_installs(machine):
    del machine.packages["torch-neuronx"]
    machine.write("sys/module/neuron/version", "2.32.6.0")
    (finding,) = [each for each in examine().findings if each.check == "glibc"]
    assert finding.status == "warning" and "Ubuntu 26.04" in finding.detail


def test_the_older_back_end_refuses_a_new_image(new_image):
    for compiling in (True, False):
        with pytest.raises(InputError, match=r"SDK 2\.31.*--backend neuron-native.*\[neuron\]"):
            sdk.versions(compiling=compiling)


@pytest.mark.parametrize("answer", ["", "a table", "null", "7", "{}", "[]", "[1]", '[{"neuron_device": 0}]'])
def test_an_unknown_answer_of_neuron_ls_is_not_taken_for_free_cores(machine, answer):
    machine.lists(answer)
    assert_finds("warning", "not understood")


def test_system_packages_come_from_dpkg_or_rpm(machine):
    machine.tool("dpkg-query", "config-files 2.33.10.0")
    assert_finds("problem", "not installed", count=2)
    machine.remove("bin/dpkg-query")
    assert_finds("warning", "neither dpkg nor rpm", count=2)
    machine.tool("rpm", "2.30.1.0_abc")
    assert_finds("warning", "2.33.10.0", count=2)


@pytest.mark.parametrize(
    ("name", "value", "status"),
    [
        ("NEURON_RT_VISIBLE_CORES", "0-1", "problem"),
        ("NEURON_RT_VISIBLE_CORES", "all", "problem"),
        ("NEURON_RT_VISIBLE_CORES", "8-11", "problem"),
        ("NEURON_RT_NUM_CORES", "2", "problem"),
        ("NEURON_LOGICAL_NC_CONFIG", "1", "warning"),
        ("NEURON_RT_DISABLE_EXECUTION_BARRIER", "1", "problem"),
        ("XLA_USE_BF16", "1", "problem"),
    ],
)
def test_a_harmful_variable_is_named(machine, monkeypatch, name, value, status):
    monkeypatch.setenv(name, value)
    assert_finds(status, name)


@pytest.mark.parametrize(("gib", "status"), [(0, "problem"), (10, "warning")])
def test_both_disks_are_checked(machine, gib, status):
    machine.disk_gib = gib
    assert_finds(status, "Make room", count=2)


def test_a_checkout_that_is_not_installed_cannot_know_its_requirements(machine, monkeypatch):
    monkeypatch.setattr(releases, "PACKAGE", "absent-package")
    assert_finds("problem", "requires are unknown")


def test_a_sound_gpu_host_passes_with_no_word_of_neurons_parts(gpu_host, capsys):
    status, out = doctor(capsys, "--json")
    found = {finding["check"]: finding for finding in json.loads(out)["findings"]}
    assert (status, {finding["status"] for finding in found.values()}) == (0, {"ok"})
    assert list(found) == [
        "back end",
        "torch",
        "gpu",
        "bfloat16",
        "memory",
        "disk for graphs",
        "disk for weights",
    ]
    assert found["gpu"]["detail"] == "NVIDIA H100, with 84.0 of 85.0 GB free"


GPU_FAULTS = {
    "built without CUDA": ("problem", "cpu", lambda m: m.torch_sees(cuda=None)),
    "driver for CUDA 12.8": ("problem", "cpu", lambda m: m.torch_sees(start_error=OLD_DRIVER)),
    "failed or hung": ("problem", "cpu", lambda m: m.write("python/torch.py", "raise ImportError")),
    "built for this GPU": ("problem", "cuda", lambda m: m.torch_sees(kernel_error=NO_KERNELS)),
    "fills or holds": ("problem", "cuda", lambda m: m.torch_sees(kernel_error="CUDA error: out of memory")),
    "Use the 3B": ("warning", "cuda", lambda m: m.torch_sees(free_gb=23, total_gb=24)),
    "stop other work": ("warning", "cuda", lambda m: m.torch_sees(free_gb=gpu.NEEDED_GB - 1)),
    "--dtype float32": ("warning", "cuda", lambda m: m.torch_sees(capability=(7, 5))),
    "Allow 40 GiB": ("warning", "cuda", lambda m: setattr(m, "memory_gib", 30)),
}


@pytest.mark.parametrize("words", GPU_FAULTS)
def test_a_fault_of_a_gpu_host_is_named_with_its_cure_and_the_default(gpu_host, words):
    status, default, plant = GPU_FAULTS[words]
    plant(gpu_host)
    assert_finds(status, words)
    assert examine().findings[0].detail.startswith(f"The default is {default},")


def test_a_gpu_just_at_both_limits_is_sound(gpu_host):
    gpu_host.torch_sees(free_gb=gpu.NEEDED_GB, capability=(8, 0))
    assert {finding.status for finding in examine().findings} == {"ok"}


@pytest.mark.parametrize("visible", ["", "-1"])
def test_a_hidden_gpu_is_a_problem(gpu_host, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert_finds("problem", f"CUDA_VISIBLE_DEVICES is '{visible}'")


def test_a_gpu_without_a_device_file_is_found_by_pytorch_or_by_nvidia_smi(gpu_host):
    gpu_host.remove("dev/nvidia0")
    assert examine().findings[0].detail.startswith("The default is cuda,")
    gpu_host.torch_sees(cuda=None)
    gpu_host.tool("nvidia-smi", "GPU 0: NVIDIA H100 (UUID: GPU-1)")
    assert_finds("problem", "built without CUDA")
    gpu_host.tool("nvidia-smi", "No devices found.", status=6)
    (devices,) = [finding for finding in examine().findings if finding.check == "devices"]
    assert "--backend cuda" in devices.cure


def test_a_gpu_beside_a_neuron_device_changes_nothing(machine):
    before = examine()
    machine.write("dev/nvidia0", "")
    machine.torch_sees()
    assert examine() == before


def test_the_child_process_agrees_with_the_real_pytorch():
    view = gpu.ask_torch()
    assert (view.version, view.available) == (torch.__version__, torch.cuda.is_available())
    assert view.available or view.error


def test_it_needs_neither_pytorch_nor_the_sdk():
    script = "import sys, qwen25_omni_neuron.diagnostics.doctor; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"torch", "torch_neuronx", "neuronx_distributed"}.isdisjoint(modules)
