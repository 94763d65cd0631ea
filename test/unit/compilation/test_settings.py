"""Compile options and buckets."""

from dataclasses import asdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron import compile_model
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.compilation.manifest import as_json
from qwen25_omni_neuron.components import protocol
from qwen25_omni_neuron.components.settings import make_settings
from qwen25_omni_neuron.errors import InputError
from support.cuda_double import installed_gpu


@pytest.fixture(scope="module")
def config(standin):
    return open_checkpoint(standin).config


@given(length=st.integers(2, 32768), batch=st.integers(1, 16) | st.integers(1, 256))
def test_default_buckets_are_few_reach_the_limits_and_survive_the_manifest(config, length, batch):
    settings = make_settings(config, backend="neuron", max_model_len=length, max_num_seqs=batch)
    buckets = settings.buckets
    assert max(buckets.thinker_decode) == (batch, length)
    assert max(buckets.talker_decode) == (batch, length + 4098) == max(buckets.talker_steps)
    graphs = sum(
        len(sizes) for kind, sizes in asdict(buckets).items() if kind.startswith(("thinker", "talker"))
    )
    assert graphs <= (23 if batch <= 16 else 26)
    for sizes in (buckets.thinker_decode, buckets.talker_decode, buckets.talker_steps):
        assert {size for size in (8, 16) if size <= batch} <= {size for size, _ in sizes}
    assert make_settings(config, **as_json(asdict(settings))) == settings


@pytest.mark.parametrize(
    ("options", "slots", "speech_dtype"),
    [
        ({"backend": "cpu"}, 4, "float32"),
        ({"backend": "neuron"}, 16, "bfloat16"),
        ({"backend": "neuron-native"}, 16, "bfloat16"),
        ({"backend": "cuda"}, 16, "bfloat16"),
        ({"backend": "neuron", "dtype": "float32"}, 16, "float32"),
        ({"backend": "neuron", "place": {"dit": "cpu"}}, 16, "float32"),
        ({"backend": "neuron", "place": {"thinker": "cpu"}}, 4, "bfloat16"),
        ({"backend": "neuron", "place": {"talker": "cpu"}}, 4, "bfloat16"),
        ({"backend": "cpu", "place": {"dit": "cuda"}}, 4, "bfloat16"),
    ],
)
def test_a_default_is_that_of_the_back_end_where_it_matters(config, options, slots, speech_dtype):
    with installed_gpu():
        settings = make_settings(config, **options)
    assert (settings.max_num_seqs, settings.speech_dtype) == (slots, speech_dtype)


def test_a_gpu_without_bfloat16_speaks_in_float32(config):
    with installed_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
        assert make_settings(config, backend="cuda", dtype="bfloat16").speech_dtype == "float32"


@pytest.mark.parametrize(
    ("options", "amx", "expected"),
    [
        ({"backend": "neuron"}, True, torch.bfloat16),
        ({"backend": "neuron"}, False, torch.float32),
        ({"backend": "neuron", "speech_dtype": "float32"}, True, torch.float32),
        ({"backend": "cuda"}, False, torch.bfloat16),
        ({"backend": "cuda", "place": {"dit": "cpu"}}, False, torch.float32),
    ],
)
def test_the_hosts_vocoder_takes_bfloat16_only_with_amx(config, monkeypatch, options, amx, expected):
    monkeypatch.setattr(protocol, "has_amx", lambda: amx)
    assert make_settings(config, **{"speech_dtype": "bfloat16", **options}).dtype_of("vocoder") == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tpu"}, "'tpu'. Choose from .*cpu"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be"),
        ({"tensor_parallel_size": True}, "tensor_parallel_size must be"),
        ({"max_model_len": 32769}, "32768, not 32769"),
        ({"max_num_seqs": 1.5}, "max_num_seqs must be a whole number"),
        ({"dtype": "float16"}, "auto, float32, bfloat16"),
        ({"speech_dtype": "auto"}, "speech_dtype"),
        ({"buckets": [128]}, "must map kinds"),
        ({"buckets": {"text": [128]}}, "no 'text' buckets. Choose from thinker_prefill"),
        ({"buckets": {"audio": []}}, "positive whole numbers"),
        ({"buckets": {"audio": [0]}}, "positive whole numbers"),
        ({"buckets": {"thinker_prefill": [128]}}, "pairs"),
        ({"buckets": {"thinker_prefill": [(128, 512)]}}, "exactly 8192"),
        ({"buckets": {"thinker_prefill": [(1, 8192)]}}, "at least 2"),
        ({"buckets": {"thinker_decode": [(5, 8192)]}}, "4x8192"),
        ({"buckets": {"talker_decode": [(1, 8192)]}}, "12290"),
        ({"buckets": {"talker_steps": [(5, 2048)]}}, "talker_steps buckets may not exceed 4x12290"),
        ({"buckets": {"vision": [100]}}, "multiple of 64"),
        ({"buckets": {"dit": [1, 4]}}, "at least 2 blocks"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(standin, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        compile_model(standin, tmp_path / "out", **{"backend": "cpu", **options}, progress=False)
    assert not (tmp_path / "out").exists()
