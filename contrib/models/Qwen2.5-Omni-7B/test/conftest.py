"""The model under test: a tiny stand-in on the CPU, unless QWEN25_OMNI_MODEL names a checkpoint."""

import os

import pytest
from modeling_qwen25_omni import build

from qwen25_omni_neuron.standin import write_standin

SMALL_ON_CPU = {
    "backend": "cpu",
    "tensor_parallel_size": 1,
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_seqs": 1,
    "buckets": {"vision": [256], "audio": [1], "dit": [2]},
}


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standin") / "7b"
    write_standin(folder)
    return folder


@pytest.fixture(scope="session")
def checkpoint(request):
    return os.environ.get("QWEN25_OMNI_MODEL") or request.getfixturevalue("standin")


@pytest.fixture(scope="session")
def compiled(checkpoint, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("compiled")
    if not os.environ.get("QWEN25_OMNI_MODEL"):
        return build(scratch, checkpoint, **SMALL_ON_CPU)
    return build(os.environ.get("QWEN25_OMNI_COMPILED") or scratch, checkpoint)
