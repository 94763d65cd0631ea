"""pip leaves the packages of AWS's images alone."""

import json
import os
import subprocess
import sys

import pytest

# PyPI has only placeholders for AWS's packages, so each image is the metadata that pip would find in it.
IMAGES = {
    "2.33": {"torch": "2.13.0+cpu", "torch_neuronx": "2.13.3.0", "neuronx_cc": "2.28.7631.0", "nki": "0.7.0"},
    "2.34": {
        "torch": "2.14.0+cpu",
        "torch_neuronx": "2.14.3.1",
        "neuronx_cc": "2.29.16866.0",
        "nki": "0.8.0",
    },
}


def dry_run(extra, packages, folder):
    for name, version in packages.items():
        (record := folder / f"{name}-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    flags = ["--dry-run", "--no-index", "--quiet", "--report", "-"]
    command = [sys.executable, "-m", "pip", "install", *flags, f"qwen25-omni-neuron[{extra}]"]
    return subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(folder)}, capture_output=True, text=True
    )


@pytest.mark.parametrize(("sdk", "transformers"), [("2.33", "5.0.0"), ("2.34", "4.57.6")])
def test_the_native_extra_replaces_nothing(sdk, transformers, tmp_path):
    done = dry_run("neuron-native", IMAGES[sdk] | {"transformers": transformers}, tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["install"] == []


def test_the_native_extra_does_not_settle_for_the_old_pytorch(tmp_path):
    done = dry_run("neuron-native", IMAGES["2.34"] | {"torch": "2.9.1"}, tmp_path)
    assert done.returncode != 0
