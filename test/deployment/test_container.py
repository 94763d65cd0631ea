"""The Dockerfile, as far as it can be checked without building it."""

import os
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from qwen25_omni_neuron.diagnostics.doctor.releases import NATIVE, NXD
from support.dockerfile import DOCKERFILE, instructions

ROOT = DOCKERFILE.parent


def lint(dockerfile):
    # The slow checks would ask the base images' registry.
    options = ["--no-config", "--slow-checks", "off", "--fail-level", "info", "--context", ROOT]
    options += ["--ignore", "tally/no-unreachable-stages"]  # it cannot follow an argument in FROM
    options += ["--ignore", "tally/prefer-telemetry-opt-out"]  # the build calls no Hugging Face library
    tally = Path(sys.executable).with_name("tally")
    return subprocess.run([tally, "lint", *options, dockerfile], capture_output=True, text=True)


def test_the_linter_accepts_it():
    result = lint(DOCKERFILE)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("right", "wrong", "rule"),
    [
        ('ENTRYPOINT ["qwen25-omni"]', "ENTRYPOINT qwen25-omni", "JSONArgsRecommended"),
        ("COPY src src", "COPY docs docs", "CopyIgnoredFile"),
    ],
)
def test_the_linter_refuses_a_broken_copy(tmp_path, right, wrong, rule):
    (tmp_path / "Dockerfile").write_text(DOCKERFILE.read_text().replace(right, wrong))
    result = lint(tmp_path / "Dockerfile")
    assert result.returncode == 1 and rule in result.stdout, result.stdout + result.stderr


def test_each_back_end_has_a_stage():
    assert {NATIVE.backend, NXD.backend} <= {line.split()[-1] for line in instructions("FROM")}


def test_it_copies_what_the_wheel_is_made_from():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = ["pyproject.toml", settings["project"]["readme"], *settings["project"]["license-files"]]
    copied = {source for line in instructions("COPY") for source in line.split()[:-1]}
    assert {Path(path).parts[0] for path in needed + packages} <= copied


def write_wheel(folder, package):
    """An empty package, given as NAME==VERSION."""
    name, version = package.split("==")
    stem = f"{name.replace('-', '_')}-{version}"
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return path


@pytest.mark.slow
def test_its_first_step_leaves_only_cpu_builds(tmp_path):
    cuda = ["nvidia-cublas-cu12==12.8", "nvidia_nccl==2.29", "cuda-bindings==13.0", "triton==3.8"]
    base = ["torch==2.14.0+cu130", "torchvision==0.29.0", "torch-neuronx==2.14.3+b1b6c66", *cuda]
    for package in ("torch==2.14.0+cpu", "torch==2.14.1+cpu", "torchvision==0.29.0+cpu"):
        folder = tmp_path / "index" / package.partition("==")[0]
        link = f'<a href="{write_wheel(folder, package).name}"></a>'
        with (folder / "index.html").open("a") as page:
            page.write(link)
    (tmp_path / "pinned.txt").write_text(base[0])  # as AWS's native image pins its own PyTorch
    venv.create(tmp_path / "image")
    site = next((tmp_path / "image").glob("lib/*/site-packages"))
    (site / "pip").symlink_to(metadata.distribution("pip").locate_file("pip"))  # quicker than installing it
    environment = {
        "PATH": f"{tmp_path}/image/bin:{os.defpath}",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_CONSTRAINT": str(tmp_path / "pinned.txt"),
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "TORCH_INDEX": (tmp_path / "index").as_uri(),
    }
    wheels = " ".join(write_wheel(tmp_path, package).name for package in base)

    for step in (f"python -m pip install --no-index {wheels}", instructions("RUN")[0]):
        subprocess.run(step, shell=True, check=True, cwd=tmp_path, env=environment)

    assert {each.name: each.version for each in metadata.distributions(path=[str(site)])} == {
        "torch": "2.14.0+cpu",
        "torchvision": "0.29.0+cpu",
        "torch-neuronx": "2.14.3+b1b6c66",
    }
