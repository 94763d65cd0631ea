"""A strict double of NxD Inference (NxDI) that really computes, on the CPU, with transformers' Qwen2.

It has what vllm-neuron 0.5.0 calls, and follows NxDI's public source. It refuses what NxDI only warns
about, and every feature that it does not model. It neither shards nor compiles.
"""

import shutil
from pathlib import Path

PACKAGE = "neuronx_distributed_inference"
VERSION = "0.10.18399"


def install(site):
    """Writes the double into a folder for `sys.path` or PYTHONPATH."""
    shutil.copytree(Path(__file__).parent / "packages" / PACKAGE, site / PACKAGE)
    _describe(site, PACKAGE, VERSION)


def install_platform(site):
    """vllm-neuron offers its platform only where /dev/neuron* exists. This plugin offers it anywhere."""
    (site / "chipless_platform.py").write_text(
        'def register():\n    return "vllm_neuron.platform.NeuronPlatform"\n'
    )
    info = _describe(site, "chipless_platform", "0")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nchipless = chipless_platform:register\n")


def _describe(site, name, version):
    info = site / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return info
