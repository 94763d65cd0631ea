"""A strict double of the Neuron SDK that really computes, on the CPU.

It follows NxD 0.18's public source. Where the SDK would go wrong in silence, or nobody knows what it
does without hardware, the double refuses. Use `installed`, or the fixture in `fixtures`.
"""

import importlib.metadata
import json
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

PACKAGES = {
    "neuronx-cc": "neuronxcc",
    "torch-neuronx": "torch_neuronx",
    "neuronx-distributed": "neuronx_distributed",
}
SDK_2_31 = {
    "neuronx-cc": "2.26.6360.0",
    "torch-neuronx": "2.9.0.2.15.32035",
    "neuronx-distributed": "0.19.28492",
}


class Sdk:
    """A site folder with the double in it. Orders and events are files, so they cross processes."""

    def __init__(self, site):
        self.site = Path(site)
        self.site.mkdir(parents=True, exist_ok=True)
        self.order()
        (self.site / "events.jsonl").touch()
        self.scripts = self.site / "bin"
        self.scripts.mkdir(exist_ok=True)
        (self.scripts / "libneuronpjrt-path").write_text("#!/bin/sh\n")
        (self.scripts / "libneuronpjrt-path").chmod(0o755)

    def install(self, distribution, version, *, placeholder=False):
        """With `placeholder` the package is empty, as those of these names on PyPI are."""
        self.uninstall(distribution)
        package = self.site / PACKAGES[distribution]
        if placeholder:
            package.mkdir()
            (package / "__init__.py").touch()
        else:
            shutil.copytree(Path(__file__).parent / "packages" / package.name, package)
        info = self.site / f"{distribution.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n")
        _forget_imports()

    def uninstall(self, distribution):
        for pattern in (PACKAGES[distribution], f"{distribution.replace('-', '_')}-*.dist-info"):
            for folder in list(self.site.glob(pattern)):
                shutil.rmtree(folder)
        _forget_imports()

    def order(self, *, reject=(), fail_restore=False, faults=None):
        """The compiler fails on the tags in `reject`. With `fail_restore`, `load` gives a ScriptModule.

        `faults` maps a tag to what its calls do: "crash" or "nan".
        """
        orders = {"reject": list(reject), "fail_restore": fail_restore, "faults": faults or {}}
        (self.site / "orders.json").write_text(json.dumps(orders))

    def events(self, kind):
        """What happened in any process: "import", "build", "compile", "layout", "load" or "first call"."""
        lines = (self.site / "events.jsonl").read_text().splitlines()
        return [event for event in map(json.loads, lines) if event["kind"] == kind]

    def compiled(self):
        return [event["tag"] for event in self.events("compile")]

    def restart(self):
        """As a new process would be: the SDK is not imported, and none of its variables is set."""
        _forget_imports()
        for name in [name for name in os.environ if name.startswith(("NEURON_", "NXD_"))]:
            del os.environ[name]


@contextmanager
def installed(site, versions=SDK_2_31):
    """Puts the double on the path of this process and its children, and leaves no trace afterwards."""
    sdk = Sdk(site)
    for distribution, version in versions.items():
        sdk.install(distribution, version)
    children = os.pathsep.join(filter(None, [str(sdk.site), os.environ.get("PYTHONPATH")]))
    with (
        mock.patch.dict(os.environ, PYTHONPATH=children, PATH=f"{sdk.scripts}:{os.environ['PATH']}"),
        mock.patch.object(sys, "path", [str(sdk.site), *sys.path]),
    ):
        sdk.restart()
        try:
            yield sdk
        finally:
            _forget_imports()


def _forget_imports():
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES.values()]:
        del sys.modules[name]
    importlib.invalidate_caches()
    importlib.metadata.MetadataPathFinder().invalidate_caches()
