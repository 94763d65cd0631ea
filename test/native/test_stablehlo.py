"""The captured graphs in StableHLO, by PyPI's torch-mlir. AWS's fork also lowers the collectives."""

import inspect
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo
from torch_mlir.compiler_utils import TorchMlirCompilerError

from qwen25_omni_neuron.backends.neuron_native.capture import captured
from qwen25_omni_neuron.checkpoint.config import parse_config
from qwen25_omni_neuron.compilation.recipes import graph_spec
from qwen25_omni_neuron.components.settings import make_settings
from qwen25_omni_neuron.components.talker.graph import NO_CODE
from qwen25_omni_neuron.layers.collectives import Collectives
from support import capturing
from support.hlo_sizes import decoder, whole_model
from support.measures import relative_error

TOLERANCE = 2e-5
# StableHLO's interpreter takes one value at a time, so everything is tiny.
BUCKETS = {
    "thinker_prefill": [(4, 64)],
    "thinker_decode": [(2, 64)],
    "talker_prefill": [(4, 32), (4, 4162)],
    "talker_decode": [(2, 32), (2, 4162)],
    "talker_steps": [(2, 32)],
    "vision": [64],
    "audio": [1],
    "dit": [2],
    "dit_steps": [(2, 3)],
}
CALLS = [
    ("thinker", "prefill_4x64"),
    ("thinker", "decode_2x64"),
    ("thinker", "scores_4x64"),
    ("talker", "steps_2x32"),
    ("vision", "patches_64"),
    ("audio", "chunks_1"),
    ("dit", "blocks_2_evaluations_3"),
]


def tiny_spec(name, **settings):
    # A vocabulary of 139 gives the scoring graph five groups to rank, and the last needs padding.
    raw = whole_model(decoder(16, 8, 2, 4, 2, 139, [1, 1, 0]), decoder(8, 8, 2, 4, 1, 70, [1, 0, 0]))
    vision, audio = (raw["thinker_config"][f"{part}_config"] for part in ("vision", "audio"))
    vision |= {"hidden_size": 16, "intermediate_size": 8, "num_heads": 4, "patch_size": 2, "window_size": 8}
    vision |= {"depth": 2, "fullatt_block_indexes": [1]}
    audio |= {"d_model": 8, "encoder_ffn_dim": 8, "encoder_attention_heads": 4, "encoder_layers": 2}
    audio |= {"num_mel_bins": 4, "n_window": 6}
    dit = {"hidden_size": 8, "num_attention_heads": 2, "head_dim": 4, "mel_dim": 4, "block_size": 4}
    dit |= {"num_hidden_layers": 3, "look_backward_layers": [0], "look_ahead_layers": [1]}
    config = parse_config(raw | {"token2wav_config": {"dit_config": dit}}, "a tiny config")
    sizes = {"max_model_len": 64, "max_num_seqs": 2, "kv_cache_tokens": 64, "buckets": BUCKETS}
    spec = graph_spec(name, config, make_settings(config, backend="neuron-native", **sizes, **settings))
    # With a region for each layer, the second runs on the first one's graph wherever they are alike.
    return replace(spec, region_layers=dict.fromkeys(spec.buckets, 1))


def with_noise(spec):
    """The plain module. Its weights and its cache are the same at every call."""
    torch.manual_seed(0)
    module = spec.build(Collectives()).to_empty(device="cpu")
    for name, tensor in module.state_dict().items():
        tensor.normal_(std=0 if name == "rank" else 0.4)
    return module


def valid_inputs(module, specs):
    inputs = []
    for name, spec in zip(inspect.signature(module.forward).parameters, specs, strict=False):
        counting = torch.arange(spec.shape[-1]).expand(spec.shape)
        values = {
            "table": 1 + torch.arange(counting.numel()).view(spec.shape),
            "codes": torch.where(counting < 2, 5 + counting, NO_CODE),
            "present": counting < spec.shape[-1] - 2,
            "segments": counting // 40,
            "tile": 0 * counting,
        }
        if name == "places":  # each row of the batch has one block
            indexes, blocks = 9 + counting[0], 1 + torch.arange(spec.shape[1])[:, None].expand(spec.shape[1:])
            values[name] = torch.stack([indexes, blocks, indexes])
        if name in ("penalties", "draws", "temperatures"):
            values[name] = torch.rand(spec.shape)
        value = values.get(name, torch.randn(spec.shape) if spec.dtype.is_floating_point else counting)
        inputs.append(value.to(spec.dtype, copy=True, memory_format=torch.contiguous_format))
    return inputs


def interpreted(graph):
    written = capturing.written_inputs(graph)
    lowered = capturing.stablehlo(graph)
    module = ir.Module.parse(str(lowered).replace("arith.constant", "stablehlo.constant"), lowered.context)

    def run(*inputs):
        with module.context, ir.Location.unknown():
            results = _stablehlo.eval_module(module, [ir.DenseElementsAttr.get(x.numpy()) for x in inputs])
        outputs = [torch.from_numpy(np.array(ir.DenseElementsAttr(result))) for result in results]
        for place in written:
            inputs[place].copy_(outputs.pop(0))
        return outputs

    return run


@pytest.mark.parametrize(("name", "bucket"), CALLS)
def test_interpreted_stablehlo_equals_the_plain_module(name, bucket):
    spec = tiny_spec(name, tensor_parallel_size=1, dtype="float32")
    plain, module = with_noise(spec), capturing.swapped(with_noise(spec))
    module.load_state_dict(plain.state_dict())
    inputs = valid_inputs(plain, spec.buckets[bucket])
    outputs = captured(module, spec, capturing.Tracer(interpreted))(*inputs)
    for ours, expected in zip(
        [*outputs, *module.buffers()], [*plain(*inputs), *plain.buffers()], strict=True
    ):
        assert ours.dtype == expected.dtype
        assert relative_error(ours.float(), expected.float()) < TOLERANCE


def launch(spec, bucket, executor):
    with capturing.first_of_ranks(spec.tensor_parallel_size):
        forward = captured(capturing.without_weights(spec), spec, capturing.Tracer(executor))
        forward(*capturing.meta_inputs(spec, bucket))


@pytest.mark.parametrize(("name", "bucket"), CALLS)
def test_all_but_the_collectives_lowers_at_four_ranks_in_bfloat16(name, bucket):
    texts = []

    def lowering(graph):
        execute = capturing.shapes_only(graph)
        capturing.drop_collectives(graph)
        texts.append(capturing.stablehlo(graph).operation.get_asm(enable_debug_info=True))
        return execute

    launch(tiny_spec(name, speech_dtype="bfloat16"), bucket, lowering)
    assert any("stablehlo.dot" in text and "bf16" in text for text in texts)
    assert not any("torch." in text.partition("#loc")[0] for text in texts)
    # Locations are part of the compiler cache's key, so one of our files would tie it to an install.
    assert all("<region>" in text and ".py" not in text for text in texts)


def test_the_public_build_stops_at_the_collectives(capfd):
    def lowering(graph):
        execute = capturing.shapes_only(graph)
        capturing.stablehlo(graph)
        return execute

    with pytest.raises(BackendCompilerFailed) as raised:
        launch(tiny_spec("thinker"), "decode_2x64", lowering)
    assert isinstance(raised.value.inner_exception, TorchMlirCompilerError)
    # MLIR writes the cause straight to standard error.
    assert re.search(r"error: .*_c10d_functional\.all_reduce", capfd.readouterr().err)
