"""The cpu back end's own matmul, against PyTorch in float64."""

from dataclasses import replace
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from qwen25_omni_neuron.backends.cpu import matmul
from qwen25_omni_neuron.backends.cpu.compiler import build_library
from qwen25_omni_neuron.backends.cpu.host import prefers_own_matmul
from qwen25_omni_neuron.backends.cpu.matmul import PanelLinear
from qwen25_omni_neuron.backends.cpu.primitives import tuned
from qwen25_omni_neuron.backends.pytorch.loading import load_rank
from qwen25_omni_neuron.compilation.recipes import CATALOG, graph_spec
from qwen25_omni_neuron.components.settings import make_settings
from qwen25_omni_neuron.layers.collectives import Collectives
from qwen25_omni_neuron.layers.linear import Activation, Linear
from support.hlo_sizes import real_config

pytestmark = pytest.mark.skipif(not prefers_own_matmul(), reason="the kernel serves AVX2 CPUs only")


def random_linear(inputs=384, outputs=448, bias=True, activation="none"):
    torch.manual_seed(0)
    linear = Linear(inputs, outputs, bias=bias, activation=activation)
    for parameter in linear.parameters():
        parameter.normal_(std=inputs**-0.5)
    return linear


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    rows=st.integers(1, 14) | st.integers(90, 800),
    inputs=st.sampled_from([16, 64, 80, 320]),
    outputs=st.sampled_from([16, 48, 64, 192]),
    bias=st.booleans(),
    activation=st.sampled_from(get_args(Activation)),
    mix=st.booleans(),
)
@example(rows=98, inputs=320, outputs=192, bias=True, activation="none", mix=True)
@example(rows=388, inputs=64, outputs=64, bias=False, activation="none", mix=True)
@example(rows=772, inputs=2048, outputs=192, bias=True, activation="gelu_tanh", mix=True)
def test_any_shape(rows, inputs, outputs, bias, activation, mix):
    plain = random_linear(inputs, outputs, bias, activation)
    x = torch.randn(inputs, rows).T[None]
    ours, expected = PanelLinear(plain, uniform_rows=mix)(x), plain.double()(x)
    assert ours.shape == expected.shape
    assert ((ours - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 1e-5


@pytest.mark.parametrize("filled", [0, 1, 383, 384, 385, 7 * 384, 8 * 384 + 1, 9 * 384])
def test_padding_rows_get_their_result(filled):
    plain, x = random_linear(activation="gelu_tanh"), torch.randn(9, 384)
    x.view(-1)[filled:] = 0
    torch.testing.assert_close(PanelLinear(plain)(x), plain(x))


def test_gelu_far_from_zero():
    plain = random_linear(16, 16, bias=False, activation="gelu_tanh")
    plain.weight.copy_(torch.eye(16))
    x = torch.cat([torch.linspace(-12, 12, 1600), torch.tensor([-1e6, -100, 100, 1e6] * 4)]).view(-1, 16)
    expected = F.gelu(x.double(), approximate="tanh").float()
    torch.testing.assert_close(PanelLinear(plain)(x), expected, rtol=1e-6, atol=1e-7)


def test_a_row_does_not_depend_on_its_batch():
    linear, x = tuned(random_linear()), torch.randn(5, 384)
    assert isinstance(linear, PanelLinear)
    alone = torch.cat([linear(row) for row in x.split(1)])
    for batch in range(2, 6):
        assert torch.equal(linear(x[:batch]), alone[:batch])


def test_a_huge_row_spares_the_others():
    linear, x = PanelLinear(random_linear()), torch.randn(400, 384)
    before = linear(x)
    x[0] *= 1e6
    assert torch.equal(linear(x)[1:], before[1:])


@pytest.mark.parametrize("frames", [24, 6, 5])
@pytest.mark.parametrize("spoilt", [0, 40, 80])
def test_strassens_rule_keeps_blocks_apart(frames, spoilt):
    linear, x = PanelLinear(random_linear(), uniform_rows=True), torch.randn(81, frames, 384)
    before, others = linear(x), torch.arange(len(x)) != spoilt
    x[spoilt] = torch.nan
    assert torch.equal(linear(x)[others], before[others])


@pytest.mark.parametrize("name", CATALOG)
def test_only_the_dit_lets_rounding_pass_between_rows(name):
    config = real_config("7b")
    spec = graph_spec(name, config, make_settings(config))
    one_layer = replace(spec, module=lambda _: nn.Sequential(Linear(384, 448, bias=False)))
    (linear,) = load_rank(
        one_layer, lambda _: iter([("0.weight", torch.ones(448, 384))]), 0, Collectives(), swap=tuned
    )
    assert bool(linear.rows_for_level) == (name == "dit")


def test_threads_change_nothing(monkeypatch):
    linear, x = PanelLinear(random_linear(), uniform_rows=True), torch.randn(400, 384)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    alone = linear(x)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(linear(x), alone)


def test_rows_of_another_width_are_refused():
    with pytest.raises(ValueError, match="384"):
        PanelLinear(random_linear())(torch.zeros(2, 192))


def test_without_a_compiler_a_library_does_the_work(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    monkeypatch.setattr(matmul, "build_library", build_library.__wrapped__)
    monkeypatch.setattr(matmul, "_kernel", matmul._kernel.__wrapped__)
    plain, x = random_linear(), torch.randn(3, 384)
    linear = tuned(plain)
    assert not isinstance(linear, PanelLinear)
    torch.testing.assert_close(linear(x), plain(x))
