"""The model under test: a stand-in on `cpu`, unless --model, --backend or --compiled say otherwise."""

from pathlib import Path

import pytest

from qwen25_omni_neuron import Omni, compile_model
from qwen25_omni_neuron.checkpoint.source import open_checkpoint, open_origin
from qwen25_omni_neuron.compilation.folder import MANIFEST, CompiledFolder
from support.forcing import Judge


@pytest.fixture(scope="session")
def finished(pytestconfig):
    """The manifest in --compiled, if that holds a finished build. Such a folder is never written to."""
    folder, backend = pytestconfig.option.compiled, pytestconfig.option.backend
    if folder and (Path(folder) / MANIFEST).exists():
        manifest = CompiledFolder(folder).manifest()
        if backend not in (None, manifest.settings["backend"]):
            pytest.exit(f"{folder} was not compiled for {backend}.", pytest.ExitCode.USAGE_ERROR)
        return manifest
    if folder and not pytestconfig.option.model:
        pytest.exit(f"{folder} holds no build. Add --model to make one.", pytest.ExitCode.USAGE_ERROR)
    return None


@pytest.fixture(scope="session")
def checkpoint(request, finished):
    if model := request.config.option.model:
        return open_checkpoint(model)
    if finished:
        return open_origin(finished.checkpoint)
    return open_checkpoint(request.getfixturevalue("standin"))


@pytest.fixture(scope="session")
def folder(pytestconfig, finished, checkpoint, tmp_path_factory):
    if finished:
        return Path(pytestconfig.option.compiled)
    return compile_model(
        checkpoint.name,
        pytestconfig.option.compiled or tmp_path_factory.mktemp("integration"),
        backend=pytestconfig.option.backend or "cpu",
        speech_dtype="float32",  # so that the waveform can be compared sample by sample
    )


@pytest.fixture(scope="session")
def built_with(folder):
    return CompiledFolder(folder).manifest().settings


@pytest.fixture(scope="package")
def model(folder, checkpoint):
    with Omni.load(folder, weights=checkpoint.folder) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def judge(checkpoint, built_with):
    return Judge(checkpoint, built_with["dtype"])
