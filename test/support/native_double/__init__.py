"""A strict double of AWS's native torch-neuronx that really computes, on the CPU.

It follows the public source of SDK 2.33. Where the SDK would go wrong or slow down in silence, the double
refuses. Its `neuron` device needs torch 2.13 or later, and a process cannot unload it. So it runs only in the
children of a test, which pick it up on `import torch`.
"""

import importlib
import json
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

SDK_2_34 = {"torch-neuronx": "2.14.3.1", "neuronx-cc": "2.29.16866.0", "nki": "0.8.0"}
DYNAMO_BACKEND = (
    "[torch_dynamo_backends]\nneuron = torch_neuronx.neuron_dynamo_backend.backend:neuron_backend\n"
)
AUTOLOAD = "[torch.backends]\ntorch_neuronx = torch_neuronx:_autoload\n"


class Sdk:
    """One machine: a site folder with the double in it. Orders and events are files, to cross processes."""

    def __init__(self, site):
        self.site = Path(site)
        shutil.copytree(Path(__file__).parent / "torch_neuronx", self.site / "torch_neuronx")
        (self.site / "events.jsonl").touch()
        self.order()
        for distribution, version in SDK_2_34.items():
            self.install(distribution, version)

    def install(self, distribution, version):
        """Replaces one distribution's version, for the processes that start from now on."""
        info = _write_metadata(self.site, distribution, version)
        if distribution == "torch-neuronx":
            (info / "entry_points.txt").write_text(DYNAMO_BACKEND + AUTOLOAD)
        elif distribution == "neuronx-cc":
            (self.site / "neuronxcc.py").write_text(f"__version__ = {version!r}\n")

    def order(self, *, cores=range(64), reject=(), out_of_memory=False, warmed_up=False, lag=0):
        """Sets how the machine behaves from now on, also in running processes.

        The compiler fails on a graph whose `inputs`, as in its "trace" event, contain a text in `reject`.
        With `out_of_memory` every graph fails to run. With `warmed_up` any new graph is refused. Each rank
        ends a program with collectives `lag` seconds after the rank before it.
        """
        orders = {"cores": [*cores], "reject": reject, "out_of_memory": out_of_memory}
        orders |= {"warmed_up": warmed_up, "lag": lag}
        (self.site / "orders.new").write_text(json.dumps(orders))
        (self.site / "orders.new").replace(self.site / "orders.json")

    def events(self, kind):
        """What happened in any process: "start", "lowering", "trace", "hit", "miss" or "refusal"."""
        lines = (self.site / "events.jsonl").read_text().splitlines()
        return [event for event in map(json.loads, lines) if event["kind"] == kind]


@contextmanager
def installed(site):
    """Puts the double on the path of this process and its children, and restores the environment afterwards.

    Each site is a machine of its own, so two sites never compete for a core.
    """
    sdk = Sdk(site)
    children = os.pathsep.join(filter(None, [str(sdk.site), os.environ.get("PYTHONPATH")]))
    with (
        mock.patch.dict(os.environ, PYTHONPATH=children),
        mock.patch.object(sys, "path", [str(sdk.site), *sys.path]),
    ):
        yield sdk


def install_native_torch_neuronx(site, monkeypatch):
    """Installs the metadata alone, on any torch. It has no code, so an attempt to import it fails."""
    info = _write_metadata(site, "torch-neuronx", SDK_2_34["torch-neuronx"])
    (info / "entry_points.txt").write_text(DYNAMO_BACKEND)
    monkeypatch.syspath_prepend(site)


def _write_metadata(site, distribution, version):
    name = distribution.replace("-", "_")
    for earlier in list(site.glob(f"{name}-*.dist-info")):
        shutil.rmtree(earlier)
    info = site / f"{name}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n")
    importlib.invalidate_caches()
    return info
