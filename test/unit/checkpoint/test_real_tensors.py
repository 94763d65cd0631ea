"""The conversion against the released checkpoints' lists of tensors, on shapes alone."""

import csv
from collections import Counter

import pytest

from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.checkpoint.tensors import TensorShapes
from qwen25_omni_neuron.compilation.recipes import CATALOG, graph_spec
from qwen25_omni_neuron.components.audio.weights import UNUSED_TENSORS
from qwen25_omni_neuron.components.settings import make_settings
from support.shared import real_checkpoint


def released(size):
    folder = real_checkpoint(size)
    with (folder / "tensors.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    shapes = {row["name"]: tuple(map(int, row["shape"].split(","))) for row in rows}
    return open_checkpoint(folder).config, TensorShapes(size, shapes)


@pytest.mark.parametrize(("size", "count"), [("7b", 2448), ("3b", 2544)])
def test_each_tensor_is_used_or_has_a_reason_not_to_be(size, count):
    config, tensors = released(size)
    settings = make_settings(config)
    for name in settings.components:
        CATALOG[name].check_tensors(config, tensors)
    assert len(tensors.shapes) == count
    assert set(tensors.shapes) - tensors.used == UNUSED_TENSORS


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
@pytest.mark.parametrize("size", ["7b", "3b"])
def test_a_ranks_weights_are_its_modules_parameters(size, ranks):
    config, tensors = released(size)
    settings = make_settings(config, tensor_parallel_size=ranks)
    last = Shard(ranks - 1, ranks)  # where the padding goes
    for name, component in CATALOG.items():
        parameters = graph_spec(name, config, settings).build().named_parameters()
        weights = component.rank_weights(config.of(name), tensors, last)
        assert shapes_of(weights) == shapes_of(parameters), name


def shapes_of(named):
    return Counter((name, tensor.shape) for name, tensor in named)
