import json

import pytest

from qwen25_omni_neuron.checkpoint.config import parse_config
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder
from qwen25_omni_neuron.standin import write_standin
from support.shared import real_checkpoint


@pytest.fixture(scope="session")
def standin_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs") / "standin"
    write_standin(folder)
    return folder


@pytest.fixture(scope="session", params=["standin", "7b"])
def either_folder(request):
    return real_checkpoint("7b") if request.param == "7b" else request.getfixturevalue("standin_folder")


@pytest.fixture(scope="session")
def make_builder():
    def make(folder, max_model_len=32768, max_patches=65536, hears=True):
        config = parse_config(json.loads((folder / "config.json").read_text()), str(folder))
        return PromptBuilder(
            folder, config, max_model_len=max_model_len, max_patches=max_patches, hears=hears
        )

    return make


@pytest.fixture(scope="module")
def reader(standin_folder, make_builder):
    return make_builder(standin_folder)._media
