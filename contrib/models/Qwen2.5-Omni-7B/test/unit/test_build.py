"""`build` on the CPU, always with the stand-in."""

import json

import pytest
from modeling_qwen25_omni import build

from qwen25_omni_neuron import InputError
from qwen25_omni_neuron.compilation.folder import MANIFEST


def test_given_settings_replace_only_their_own_defaults(standin, tmp_path):
    folder = build(tmp_path, standin, backend="cpu", components=["thinker"], max_model_len=128)
    settings = json.loads((folder / MANIFEST).read_text())["settings"]
    expected = {"backend": "cpu", "max_model_len": 128, "tensor_parallel_size": 4, "dtype": "bfloat16"}
    assert {name: settings[name] for name in expected} == expected


def test_a_bad_setting_is_refused_before_anything_is_written(standin, tmp_path):
    with pytest.raises(InputError, match="tensor_parallel_size"):
        build(tmp_path / "compiled", standin, backend="cpu", tensor_parallel_size=0)
    assert not (tmp_path / "compiled").exists()
