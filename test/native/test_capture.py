"""What `torch.compile` is given at TP=4, for every default bucket of the real 7B and 3B."""

from dataclasses import replace

import pytest
import torch

from qwen25_omni_neuron.backends.neuron_native.capture import captured
from qwen25_omni_neuron.backends.neuron_native.fence import Fence
from qwen25_omni_neuron.components.catalog import CATALOG
from qwen25_omni_neuron.components.settings import COMPONENTS, make_settings
from support.capturing import (
    Tracer,
    aten,
    c10d,
    calls,
    first_of_ranks,
    meta_inputs,
    without_weights,
    written_inputs,
)
from support.hlo_sizes import real_config

# The two sizes have one DiT.
CASES = [(size, name) for size in ("7b", "3b") for name in COMPONENTS if (size, name) != ("3b", "dit")]
ONE_LAYER = {"num_hidden_layers": 1}
SHALLOW = {  # one layer of each kind
    "thinker": ONE_LAYER,
    "talker": ONE_LAYER,
    "vision": {"depth": 2, "fullatt_block_indexes": (1,)},
    "audio": {"encoder_layers": 1},
    "dit": {"num_hidden_layers": 3, "look_backward_layers": (0,), "look_ahead_layers": (1,)},
}


@pytest.fixture(scope="module", autouse=True)
def four_ranks():
    with first_of_ranks(4):
        yield


def real_spec(size, name, **depth):
    config = real_config(size)
    settings = make_settings(config, backend="neuron-native")
    return CATALOG[name].spec(replace(config.of(name), **depth), settings)


def launches_of(spec, module, buckets):
    """Yields each bucket, the launches of one call and its outputs. A graph break would raise."""
    tracer = Tracer()
    forward = captured(module, spec, tracer)
    for bucket in buckets:
        tracer.launches = []
        outputs = forward(*meta_inputs(spec, bucket))
        yield bucket, tracer.launches, outputs


def check_cache(module, launches):
    caches = list(module.buffers())
    written = [inputs[place] for graph, inputs in launches for place in written_inputs(graph)]
    assert sorted(map(id, written)) == sorted(map(id, caches)), "the cache is not written in place"
    for graph, _ in launches:
        returned = {node.meta["val"].shape for node in graph.graph.output_node().args[0]}
        assert returned.isdisjoint(cache.shape for cache in caches), "a cache is returned"
        for write in calls(graph, aten.copy_.default):
            assert list(write.args[1].users) == [write], "a graph reads what it wrote"


def check_types(launches):
    for graph, inputs in launches:
        assert all(x.is_contiguous() and x.dtype not in (torch.int64, torch.float64) for x in inputs)
        assert len(set(map(id, inputs))) == len(inputs)
        assert not any(calls(graph, each) for each in (aten.gather.default, aten.remainder.Scalar))
        assert all(node.meta["val"].dtype == torch.float32 for node in calls(graph, aten.gelu.default))


@pytest.mark.parametrize("depth", ["shallow", pytest.param("whole", marks=pytest.mark.full_size)])
@pytest.mark.parametrize(("size", "name"), CASES)
def test_every_bucket_captures_and_writes_its_cache_in_place(size, name, depth):
    spec = real_spec(size, name, **(SHALLOW[name] if depth == "shallow" else {}))
    module = without_weights(spec)
    assert spec.tensor_parallel_size == 4
    assert bool(spec.optional) == (name in ("thinker", "talker", "dit"))
    assert bool(list(module.buffers())) == (name in ("thinker", "talker", "dit"))
    for bucket, launches, outputs in launches_of(spec, module, spec.buckets):
        check_cache(module, launches)
        if bucket.startswith(("decode_", "steps_", "blocks_")):
            assert len(launches) == 1
        check_types(launches)
        assert all(output.is_contiguous() for output in outputs)
        assert any(calls(graph, c10d.wait_tensor.default) for graph, _ in launches)
        assert any(calls(graph, aten.gelu.default) for graph, _ in launches) != CATALOG[name].has_cache


def test_the_two_sizes_have_one_dit():
    assert real_config("7b").of("dit") == real_config("3b").of("dit")


def test_a_cache_that_is_assigned_anew_fails_the_check():
    spec = real_spec("7b", "thinker", **ONE_LAYER)
    module = without_weights(spec, swap=lambda plain: plain)
    ((_, launches, _),) = launches_of(spec, module, ["decode_1x2048"])
    with pytest.raises(AssertionError, match="not written in place"):
        check_cache(module, launches)


def test_equal_groups_of_layers_share_a_graph():
    spec = real_spec("7b", "audio", encoder_layers=6)
    spec = replace(spec, region_layers={"chunks_4": 2})
    ((_, launches, _),) = launches_of(spec, without_weights(spec), ["chunks_4"])
    before, *groups, after = (graph for graph, _ in launches)
    assert groups == [groups[0]] * 3
    assert len({before, groups[0], after}) == 3


def test_the_fence_sees_each_launch_that_holds_collectives_and_meets_at_each_change():
    spec = replace(real_spec("7b", "thinker", num_hidden_layers=4), region_layers={"prefill_64x2048": 2})
    tracer, met = Tracer(), []
    fence = Fence(lambda: met.append("core"), lambda: met.append(len(tracer.launches)))
    forward = captured(without_weights(spec), spec, tracer, fence)
    for bucket in ("prefill_64x2048", "decode_1x2048", "decode_1x2048"):
        forward(*meta_inputs(spec, bucket))
    # The masks need no fence, and nor do the second two layers or the second step.
    assert len(tracer.launches) == 6 and met == ["core", 1, "core", 3, "core", 4]


def test_a_call_uploads_one_tensor_for_each_dtype():
    spec = real_spec("7b", "talker", **ONE_LAYER)
    module = without_weights(spec)
    ((_, ((_, inputs),), _),) = launches_of(spec, module, ["steps_8x2048"])
    state = set(map(id, [*module.parameters(), *module.buffers()]))
    sent = sorted(str(x.dtype) for x in inputs if id(x) not in state and x.shape not in [(2048,), (8448,)])
    assert sent == ["torch.bfloat16", "torch.float32", "torch.int32"]
