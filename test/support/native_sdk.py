"""The metadata of AWS's native torch-neuronx. It has no code, so an attempt to import it fails."""


def install_native_torch_neuronx(site, monkeypatch):
    info = site / "torch_neuronx-2.14.3.1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: torch-neuronx\nVersion: 2.14.3.1\n")
    (info / "entry_points.txt").write_text("[torch_dynamo_backends]\nneuron = torch_neuronx:backend\n")
    monkeypatch.syspath_prepend(site)
