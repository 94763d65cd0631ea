"""The SDK's double imitates and refuses what it must. Otherwise passing on it would show nothing."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from support.neuron_double import SDK_2_31, installed

pytest_plugins = ["support.neuron_double.fixtures"]

FLAGS = "--target=trn2 --lnc=2"
RUNTIME = {"NEURON_RT_VISIBLE_CORES": "0-3", "NEURON_LOGICAL_NC_CONFIG": "2"}
X = torch.ones(2)


class Toy(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.offset, self.loose = body, 1.0, torch.ones(1)
        self.weight = nn.Parameter(torch.full((1,), 99.0))
        self.register_buffer("total", torch.full((1,), 99.0))

    def forward(self, x, y=None):
        return self.body(self, x)


def accumulate(toy, x):
    toy.total = toy.total + (x * toy.weight).sum()
    return (toy.total + toy.offset,)


def shards(ranks=4):
    return [{"weight": torch.tensor([rank + 1.0])} for rank in range(ranks)]


@pytest.fixture
def nxd(sdk):
    os.environ.update(RUNTIME)
    importlib.import_module("neuronx_distributed.parallel_layers")
    return sys.modules["neuronx_distributed"]


@pytest.fixture
def compile_toy(nxd, tmp_path):
    def compile_it(toy=accumulate, buckets=(("a", X),), ranks=4, flags=FLAGS):
        with nxd.NxDParallelState(world_size=ranks, tensor_model_parallel_size=ranks):
            builder = nxd.ModelBuilder(toy if isinstance(toy, nn.Module) else Toy(toy))
            for tag, args in buckets:
                builder.trace(args, tag=tag)
            return builder.compile(compiler_workdir=tmp_path, compiler_args=flags)

    return compile_it


def ready(model):
    model.set_weights(shards(model.world_size))
    model.to_neuron()
    return model


def test_only_some_buckets_may_take_an_optional_input(compile_toy):
    model = ready(compile_toy(buckets=[("a", X), ("b", (X, X + 1))]))
    assert [model(X)[0].item(), model(X, X + 1)[0].item()] == [3, 5]
    with pytest.raises(AssertionError):
        model(X, X + 1, model_name="a")


def test_a_saved_model_has_frozen_values_given_weights_and_zeroed_state(nxd, compile_toy, tmp_path, sdk):
    toy = Toy(accumulate)
    compiled = compile_toy(toy, [("a", X), ("b", torch.ones(3))])
    toy.offset = 50.0
    compiled.save(str(tmp_path / "model.pt"))
    model = ready(nxd.NxDModel.load(str(tmp_path / "model.pt")))
    assert model(X)[0].item() == 3
    model.to_neuron()
    assert model(torch.ones(3), model_name="b")[0].item() == 6
    assert [model.read_from_neuron_buffer("total", rank).item() for rank in range(4)] == [5, 10, 15, 20]
    model.write_to_neuron_buffer(torch.tensor([7.0]), "total", 0)
    assert model(X)[0].item() == 10
    model.replace_weights(shards())
    assert model(X)[0].item() == 3
    assert sorted(sdk.compiled()) == ["a", "b"]
    assert {file.name for file in tmp_path.glob("a/*/*")} == {"graph.neff", "log-neuron-cc.txt"}


def test_collectives_join_the_ranks_and_the_sum_overwrites_its_input(nxd, compile_toy):
    def body(toy, x):
        accumulate(toy, x)
        part = x * toy.weight
        joined = nxd.parallel_layers.gather_from_tensor_model_parallel_region(part)
        return joined, nxd.parallel_layers.reduce_from_tensor_model_parallel_region(part), part

    joined, total, part = ready(compile_toy(body))(X)
    assert joined.tolist() == [1, 1, 2, 2, 3, 3, 4, 4]
    assert total.tolist() == part.tolist() == [10, 10]


def test_the_context_is_needed_with_both_sizes_and_before_the_builder(nxd):
    with pytest.raises(AssertionError, match="not initialized"):
        nxd.parallel_layers.reduce_from_tensor_model_parallel_region(X)
    for size in ("world_size", "tensor_model_parallel_size"):
        with pytest.raises(ValueError, match="either alone"):
            nxd.NxDParallelState(**{size: 4})
    early = nxd.ModelBuilder(Toy(accumulate))
    with nxd.NxDParallelState(4, 0, 4), pytest.raises(ValueError, match="world size of 1"):
        early.trace(X, tag="a")


class Starred(nn.Module):
    def forward(self, *inputs):
        return inputs


class Defaulted(nn.Module):
    def forward(self, x, scale=2):
        return x * scale


def stateful_when_long(toy, x):
    return accumulate(toy, x) if len(x) > 2 else (x,)


BAD_BUILDS = [
    ({"toy": Starred()}, NotImplementedError, "args"),
    ({"toy": Defaulted()}, ValueError, "non-None default"),
    ({"buckets": [("a", [X])]}, ValueError, "tuple of tensors"),
    ({"buckets": [("a", (X, 1))]}, ValueError, "tensors"),
    ({"buckets": [("a", (X, X + 1, X + 2))]}, ValueError, "too many"),
    ({"buckets": [("a", ())]}, ValueError, "missing"),
    ({"buckets": [("a", (X, X))]}, RuntimeError, "two inputs"),
    ({"buckets": [("a", X), ("a", torch.ones(3))]}, ValueError, "repeated"),
    ({"buckets": []}, ValueError, "No traces"),
    ({"flags": {"other": FLAGS}}, ValueError, "Missing compiler args"),
    ({"flags": FLAGS.split()}, RuntimeError, "Compilation process failed"),
    ({"flags": "--lnc=2"}, RuntimeError, "Compilation process failed"),
    ({"flags": "--target=trn2"}, RuntimeError, "Compilation process failed"),
    ({"toy": lambda toy, x: x.sort()[0]}, RuntimeError, "Compilation process failed"),
    ({"toy": lambda toy, x: x.double().float()}, RuntimeError, "Compilation process failed"),
    ({"toy": lambda toy, x: 1 / 0}, RuntimeError, "HLO generation failed: division"),
    ({"toy": lambda toy, x: x if x.sum() > 0 else -x}, RuntimeError, "values"),
    ({"toy": lambda toy, x: x[x > 0]}, RuntimeError, "values"),
    ({"toy": lambda toy, x: x * x.tolist()[0]}, RuntimeError, "values"),
    ({"toy": lambda toy, x: x * toy.loose}, RuntimeError, "neither an input"),
    ({"toy": lambda toy, x: toy.total[:1].add_(1)}, RuntimeError, "in place"),
    ({"toy": lambda toy, x: setattr(toy, "total", x + 1)}, RuntimeError, "shape or dtype"),
    ({"toy": lambda toy, x: torch.distributed.all_reduce(x)}, RuntimeError, "does nothing"),
    ({"toy": Toy(accumulate).to("meta")}, RuntimeError, "meta"),
    ({"toy": stateful_when_long, "buckets": [("a", X), ("b", torch.ones(3))]}, RuntimeError, "differing"),
]


@pytest.mark.parametrize(("arguments", "error", "words"), BAD_BUILDS)
def test_a_bad_build_is_refused(compile_toy, arguments, error, words):
    with pytest.raises(error, match=words):
        compile_toy(**arguments)


@pytest.mark.parametrize("tag", ["", "a.b", "forward", "keys"])
def test_a_bad_tag_is_refused_only_after_compiling(compile_toy, sdk, tag):
    with pytest.raises(RuntimeError, match="Failed to build"):
        compile_toy(buckets=[(tag, X)])
    assert sdk.compiled() == [tag]


def test_an_ordered_failure_gives_its_tag_in_the_cause_and_leaves_a_log(compile_toy, sdk, tmp_path):
    sdk.order(reject=["b"])
    with pytest.raises(RuntimeError, match=r"^Compilation process failed$") as caught:
        compile_toy(buckets=[("a", X), ("b", torch.ones(3))])
    assert str(caught.value.__cause__) == "Compilation failed for b"
    (log,) = tmp_path.glob("b/*/*")
    assert "NCC_EVRF007" in log.read_text()


def test_saving_and_loading_can_fail(nxd, compile_toy, sdk, tmp_path):
    path = str(tmp_path / "model.pt")
    with pytest.raises(RuntimeError, match="no tensor"):
        compile_toy(lambda toy, x: ()).save(path)
    torch.jit.save(torch.jit.script(nn.Identity()), path)
    with pytest.raises(ValueError, match="not produced with"):
        nxd.NxDModel.load(path)
    compile_toy().save(path)
    sdk.order(fail_restore=True)
    with pytest.warns(UserWarning, match="Unable to reconstruct"):
        assert isinstance(nxd.NxDModel.load(path), torch.jit.ScriptModule)


def test_calls_come_in_order(compile_toy):
    model = compile_toy()
    with pytest.raises(RuntimeError, match="not initialized"):
        model(X)
    with pytest.raises(RuntimeError, match="Missing weight"):
        model.to_neuron()
    with pytest.raises(ValueError, match="already loaded"):
        ready(model).set_weights(shards())


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        (shards(3), "list of 4"),
        ([*shards(3), {}], "Missing weight tensor with key weight"),
        ([{"weight": X[:1], "total": X[:1]}] * 4, "Unexpected"),
        ([{"weight": X}] * 4, "must be"),
        ([{"weight": X[:1].bfloat16()}] * 4, "must be"),
    ],
)
def test_wrong_weights_are_refused(compile_toy, weights, words):
    with pytest.raises(RuntimeError, match=words):
        compile_toy().set_weights(weights)


def test_a_buffer_that_is_only_read_is_a_weight(compile_toy):
    with pytest.raises(RuntimeError, match="Missing weight tensor with key total"):
        ready(compile_toy(lambda toy, x: x * toy.total))


@pytest.mark.parametrize(
    ("x", "name", "error"),
    [
        (torch.ones(5), None, KeyError),
        (X, None, AssertionError),
        (X, "long", AssertionError),
        (torch.ones(3), "a", AssertionError),
        (X.bfloat16(), "a", RuntimeError),
        (torch.ones(4)[::2], "a", RuntimeError),
    ],
)
def test_a_wrong_call_is_refused(compile_toy, x, name, error):
    model = ready(compile_toy(buckets=[("a", X), ("twin", X), ("long", torch.ones(3))]))
    assert model(X, model_name="twin")[0].item() == 3
    with pytest.raises(error):
        model(x, model_name=name)


def test_an_unused_input_is_still_required(compile_toy):
    model = ready(compile_toy(buckets=[("a", (X, X + 1))]))
    assert model(X, y=X)[0].item() == 3
    with pytest.raises(KeyError):
        model(X)


def test_the_runtime_checks_cores_lnc_and_world_size(compile_toy):
    with pytest.raises(RuntimeError, match="8 cores are needed"):
        ready(compile_toy(ranks=8))
    with pytest.raises(RuntimeError, match="does not match --lnc=1"):
        ready(compile_toy(flags="--target=trn2 --lnc=1"))
    ready(compile_toy())
    with pytest.raises(RuntimeError, match="one world size"):
        ready(compile_toy(ranks=2))
    os.environ["NEURON_RT_VISIBLE_CORES"] = "4-7"
    with pytest.raises(RuntimeError, match="after the SDK was imported"):
        ready(compile_toy())


def test_it_reaches_children_and_leaves_no_trace(tmp_path):
    before = dict(os.environ), list(sys.path)
    script = "from importlib.metadata import version; print(version('neuronx-cc'))"
    with installed(tmp_path, {**SDK_2_31, "neuronx-cc": "2.27.5334.0"}):
        os.environ.update(RUNTIME)
        assert importlib.import_module("neuronxcc").__version__ == "2.27.5334.0"
        assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "2.27.5334.0"
    assert (dict(os.environ), sys.path) == before
    assert not {"neuronxcc", "torch_neuronx"} & sys.modules.keys()
