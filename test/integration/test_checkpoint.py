"""What needs no compile: imports, the config, the division of heads, and the conversion of tensors."""

import pkgutil
from importlib import import_module
from types import UnionType

import pytest
from transformers import Qwen2_5OmniConfig

import qwen25_omni_neuron
from qwen25_omni_neuron.backends.neuron import sdk
from qwen25_omni_neuron.checkpoint.sharding import PADDING, Shard
from qwen25_omni_neuron.compilation.recipes import CATALOG, graph_spec
from qwen25_omni_neuron.components.audio.weights import UNUSED_TENSORS
from qwen25_omni_neuron.components.settings import make_settings

RANKS = 4


def test_the_public_names_and_every_component_import():
    for name in qwen25_omni_neuron.__all__:
        value = getattr(qwen25_omni_neuron, name)
        assert isinstance(value, UnionType) or value.__name__ == name  # a union of types has no name
    components = import_module("qwen25_omni_neuron.components")
    found = pkgutil.walk_packages(components.__path__, f"{components.__name__}.")
    imported = {import_module(module.name).__name__ for module in found}
    assert {f"{components.__name__}.{name}.graph" for name in CATALOG} <= imported


def test_the_sdk_is_aws_own(pytestconfig):
    if pytestconfig.option.backend == "neuron":
        assert {"torch-neuronx", "neuronx-distributed"} <= sdk.versions(compiling=False).keys()
    elif pytestconfig.option.backend == "neuron-native":
        assert {"torch-neuronx", "neuronx-cc"} <= sdk.native_versions().keys()
    else:
        pytest.skip("needs --backend=neuron or --backend=neuron-native")


def test_the_config_is_read_as_transformers_reads_it(checkpoint):
    theirs = Qwen2_5OmniConfig.from_pretrained(checkpoint.folder)
    for name, expected in (("thinker", theirs.thinker_config.text_config), ("talker", theirs.talker_config)):
        ours = checkpoint.config.of(name)
        for key in ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"):
            assert getattr(ours, key) == getattr(expected, key), (name, key)
        assert list(ours.mrope_section) == expected.rope_scaling["mrope_section"]


@pytest.mark.parametrize("name", ["thinker", "talker"])
def test_each_query_head_is_on_one_rank_beside_its_kv_head(checkpoint, name):
    config = checkpoint.config.of(name)
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    pairs = []
    for rank in range(RANKS):
        queries, kv = Shard(rank, RANKS).split_heads(heads, kv_heads, config.head_dim)
        group = len(queries.units) // len(kv.units)
        pairs += [(head, kv.units[at // group]) for at, head in enumerate(queries.units) if head != PADDING]
    assert sorted(pairs) == [(head, head // (heads // kv_heads)) for head in range(heads)]


def test_every_tensor_is_converted(checkpoint):
    tensors = checkpoint.tensors().shapes()
    for name in CATALOG:
        CATALOG[name].check_tensors(checkpoint.config, tensors)
    assert set(tensors.shapes) - tensors.used == UNUSED_TENSORS


@pytest.mark.parametrize("name", CATALOG)
def test_every_parameter_of_every_rank_gets_a_weight(checkpoint, name):
    config, tensors = checkpoint.config, checkpoint.tensors().shapes()
    module = graph_spec(name, config, make_settings(config, tensor_parallel_size=RANKS)).build()
    wanted = {key: parameter.shape for key, parameter in module.named_parameters()}
    for rank in range(RANKS):
        weights = CATALOG[name].rank_weights(config.of(name), tensors, Shard(rank, RANKS))
        assert {key: weight.shape for key, weight in weights} == wanted
