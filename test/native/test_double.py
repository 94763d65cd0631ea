"""The double of the native SDK computes, caches, and refuses what it should.

Each trial runs in a fork of `python test_double.py`, which has the double loaded.
"""

import atexit
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.functional import gelu, rms_norm

from support.native_double import installed

NO_DEVICE = {
    "NEURON_PLATFORM_TARGET_OVERRIDE": "trn2",
    "NEURON_LOGICAL_NC_CONFIG": "2",
    "NEURON_RT_FAKE_INSTANCE_TYPE": "trn2.48xlarge",
}
SETTINGS = {
    "NEURON_NUMA_PIN": "0",
    "NEURON_RT_IO_RING_CACHE_SIZE": "32",
    "NEURON_RT_XU_COMPUTE_MAX_QUEUED_REQUESTS": "32",
    "TORCH_NEURONX_SEGMENT_ALLOCATOR_CONFIG": "kRoundupPower2Divisions=64",
}
TRIALS = {}


def gives(expected, *, ranks=1, joined=True, orders=None, **environment):
    """Declares a trial. `expected` is each rank's value, or a part of its error."""

    def declare(function):
        TRIALS[function.__name__] = function, expected, ranks, joined, orders or {}, environment
        return function

    return declare


def refused(reason, **settings):
    return gives(f"RefusedError: {reason}", **settings)


def join(size=None):
    size = size or int(os.environ["LOCAL_WORLD_SIZE"])
    store = dist.FileStore("store", size) if size > 1 else dist.HashStore()
    dist.init_process_group("neuron", store=store, rank=int(os.environ["LOCAL_RANK"]), world_size=size)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).to("neuron")


def compiled(function, **settings):
    return torch.compile(function, **{"backend": "neuron", "fullgraph": True, "dynamic": False, **settings})


def double(tensor):
    return 2 * tensor


def write(cache, row):
    cache[0] = row
    return row.sum()


def summed(tensor):
    return functional.all_reduce(tensor, "sum", dist.group.WORLD)


def counters():
    metrics = importlib.import_module("torch_neuronx.metrics")
    return [metrics.get_counter_value(f"CompilationCache.Persistent{name}") for name in ("Hits", "Misses")]


def hits_and_misses(function=double, **environment):
    """Compiles in a new process."""

    def run(_):
        os.environ.update(environment)
        join()
        compiled(function)(ones(2))
        torch.neuron.synchronize()
        return counters()

    return in_forks(run)[0]


@gives([[3, 3], [1, 1, 2, 2]], ranks=2)
def collectives_compute():
    def both(tensor):
        return summed(tensor), functional.all_gather_tensor(tensor, 0, dist.group.WORLD)

    return [output.tolist() for output in compiled(both)(torch.full([2], dist.get_rank() + 1.0).to("neuron"))]


@gives([[1, 1], [0, 0]])
def a_cache_is_written_in_place():
    cache = torch.zeros(2, 2).to("neuron")
    compiled(write)(cache, ones(2))
    return cache.tolist()


@gives(True)
def new_memory_is_garbage():
    return torch.empty(3, device="neuron").cpu().isnan().all().item()


@refused("device work before init_process_group", joined=False)
def early_device_work():
    ones(2)


@refused("device work in a process that was forked")
def late_fork():
    return in_forks(lambda _: ones(2))[0]


@refused("two ranks on core 5", joined=False, NEURON_RT_VISIBLE_CORES="5")
def shared_core():
    both = multiprocessing.get_context("fork").Barrier(2)
    first, second = in_forks(lambda _: (outcome(join), both.wait())[0], 2)
    return first or second


@refused("a second world size")
def second_world_size():
    dist.destroy_process_group()
    join(2)


@refused("graph breaks")
def graph_break():
    compiled(lambda x: (x + 1, torch._dynamo.graph_break(), x + 2), fullgraph=False)(ones(2))


@refused("dynamic shapes")
def dynamic_shapes():
    compiled(double, dynamic=True)(ones(2))


@refused("unknown options")
def unknown_option():
    compiled(double, options={"fallback": False})(ones(2))


@refused("fallback to the CPU")
def fallback_by_option():
    compiled(double, options={"fallback_execution": True})(ones(2))


@refused("fallback to the CPU", TORCH_NEURONX_DISABLE_FALLBACK_EXECUTION="0")
def fallback_by_environment():
    compiled(double)(ones(2))


@refused("weight_layout_optimization")
def weight_layout():
    compiled(double, options={"weight_layout_optimization": True})(ones(2))


@refused("a compile after warm-up", orders={"warmed_up": True})
def late_compile():
    compiled(double)(torch.empty(2, device="neuron"))


@refused("_c10d_functional.broadcast.default does not compile")
def compiled_broadcast():
    compiled(lambda x: functional.broadcast(x, 0, dist.group.WORLD))(ones(2))


@gives("Unsupported")
def compiled_send():  # Dynamo itself refuses it, for any back end
    compiled(lambda x: dist.send(x, 1))(ones(2))


@refused("ranks call different graphs", ranks=2)
def different_graphs():
    compiled(summed)(ones(2 + dist.get_rank())).cpu()


def change_of_program(between):
    first, second = compiled(summed), compiled(lambda x: summed(2 * x))
    for program in (first, second, first):  # so that no tracing hides the race
        program(ones(2)).cpu()
        meet()
    first(ones(2))
    between()
    return second(ones(2)).tolist()


def meet():
    dist.group.WORLD._get_backend(torch.device("neuron")).barrier().wait()


@refused("an unfenced change", ranks=2)
def meeting_without_waiting_for_the_device():
    change_of_program(meet)


@refused("an unfenced change", ranks=2, orders={"lag": 0.5})
def waiting_for_the_device_without_a_meeting():
    def between():
        torch.neuron.synchronize()
        if dist.get_rank() == 1:  # the slow rank overtakes nobody, so it must not wait for the refused one
            os._exit(0)

    change_of_program(between)


@gives([4, 4], ranks=2, orders={"lag": 0.05})
def a_fenced_change_and_a_repeat_pass():
    return change_of_program(lambda: (compiled(summed)(ones(2)), torch.neuron.synchronize(), meet()))


@refused("the execution barrier is off", NEURON_RT_DISABLE_EXECUTION_BARRIER="1")
def no_barrier():
    """It is refused as it joins."""


@refused("the rank is pinned to another chip", NEURON_NUMA_PIN="1", NEURON_RT_VISIBLE_CORES="8")
def pinned_by_local_rank():
    """It is refused as it joins."""


@refused("slow defaults: ['NEURON_RT_IO_RING_CACHE_SIZE']", joined=False)
def default_ring():
    del os.environ["NEURON_RT_IO_RING_CACHE_SIZE"]
    join()


@refused("a blocking upload", orders={"warmed_up": True})
def blocking_upload():
    ones(2)


def with_index(function):
    return compiled(lambda x, index: function(x, index.long()))(ones(3, 2), ones(1, dtype=torch.int32))


@refused("aten.index_copy, which moves each element")
def write_by_index_copy():
    with_index(lambda cache, index: cache.index_copy(0, index, cache[:1]))


@refused("aten.index_put, which moves each element")
def write_past_a_whole_dimension():
    with_index(lambda cache, index: torch.ops.aten.index_put(cache, [None, index], cache[:, :1]))


@refused("aten.gather, which moves each element")
def read_by_gather():
    with_index(lambda cache, index: cache.gather(0, index.expand(1, 2)))


@refused("the graph reads what it has written")
def read_after_write():
    with_index(lambda cache, index: cache.index_put_((index,), 2 * cache[:1]).sum())


@refused("integer division")
def remainder_of_three():
    compiled(lambda x: x % 3)(ones(2, dtype=torch.int32))


@refused("an RMSNorm that is spelled out")
def spelled_out_norm():
    compiled(lambda x: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6))(ones(2))


@gives([1, 1])
def the_hardware_norm_passes():
    return compiled(lambda x, weight: rms_norm(x, [2], weight, 0.0))(ones(2), ones(2)).tolist()


@refused("input 0 is on the cpu")
def host_input():
    compiled(double)(torch.ones(2))


@refused("input 0 is strided")
def strided_input():
    compiled(double)(ones(2, 3).T)


@refused("float64")
def float64_input():
    compiled(double)(ones(2, dtype=torch.float64))


@refused("input 0 is int64")
def int64_input():
    compiled(double)(ones(2, dtype=torch.int64))


@refused("eager arithmetic on the device: aten.mul")
def eager_product():
    double(ones(2))


@refused("eager arithmetic on the device: aten.zero_")
def eager_zeros():
    torch.zeros(2, device="neuron")


@refused("eager arithmetic on the device: a copy that casts")
def eager_cast():
    ones(2).bfloat16()


@refused("eager arithmetic on the device: a strided copy")
def eager_slice():
    ones(2, 3)[:, :2].cpu()


@refused("bfloat16 GELU")
def narrow_gelu():
    compiled(lambda x: gelu(x))(ones(2, dtype=torch.bfloat16))


@refused("the graph reassigns state")
def reassigned_cache():
    class Layer(torch.nn.Module):
        def forward(self, row):
            self.cache = self.cache + row
            return row.sum()

    layer = Layer()
    layer.register_buffer("cache", ones(2))
    compiled(layer)(ones(2))


@refused("input 0 is strided")
def strided_cache():
    compiled(lambda cache: (cache.sum(), cache.add_(1))[0])(ones(2, 3).T)


def write_both(keys, values):
    total = keys + values
    keys.add_(1)
    values.add_(1)
    return total


@refused("input 0 is written, and shares storage")
def caches_in_one_storage():
    compiled(write_both)(*ones(2, 3))


@refused("a written input overlaps another")
def overlapping_caches():
    cache = ones(3)
    compiled(write_both)(cache[:2], cache[1:])


@refused("an index out of range")
def index_out_of_range():
    compiled(lambda table, index: table[index])(ones(1), ones(1, dtype=torch.int32)).cpu()


@refused("reading the device in compile-only mode", joined=False, TORCH_NEURONX_COMPILE_ONLY="1", **NO_DEVICE)
def compile_only_output():
    compiled(double)(ones(2)).cpu()


@refused("compiling without a device needs", joined=False, TORCH_NEURONX_COMPILE_ONLY="1")
def compile_only_without_a_target():
    compiled(double)(ones(2))


@gives([None, []], joined=False)
def early_exit_stores_nothing():
    def leave(_):
        join()
        compiled(double)(ones(2))
        atexit._run_exitfuncs()
        return "left in peace"

    return [in_forks(leave)[0], [str(path) for path in Path("cache").rglob("*.neff")]]


def error_after_a_call():
    output = outcome(compiled(double), ones(2))
    return "raised at once" if isinstance(output, str) else output.cpu()


@gives("NEFFCompilationError", orders={"reject": ["float32[2]"]})
def a_compile_error_is_late():
    return error_after_a_call()


@gives("RuntimeError: The device is out of memory", orders={"out_of_memory": True})
def out_of_memory_is_late():
    return error_after_a_call()


@gives([[None, None], [None, 1]], TORCH_NEURONX_METRICS_ENABLED="1")
def counters_wait_for_synchronize():
    compiled(double)(ones(2))
    before = counters()
    torch.neuron.synchronize()
    return [before, counters()]


@gives([None, None], joined=False)
def counters_are_off_by_default():
    return hits_and_misses()


@gives([[None, 1], [1, None], *[[None, 1]] * 3], joined=False, TORCH_NEURONX_METRICS_ENABLED="1")
def the_key_covers_flags_compiler_and_source_lines():
    return [
        hits_and_misses(),
        hits_and_misses(),
        hits_and_misses(NEURON_CC_FLAGS="--verbose=info"),
        hits_and_misses(NEURONXCC_VERSION="2.30"),
        hits_and_misses(lambda tensor: 2 * tensor),
    ]


@gives([[None, 1], [None, 1]], joined=False, TORCH_NEURONX_METRICS_ENABLED="1")
def a_read_only_cache_only_warns():
    Path("cache").mkdir(mode=0o555)
    return [hits_and_misses(), hits_and_misses()]


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        cause = getattr(error, "inner_exception", error)  # Dynamo wraps what a back end raises
        return f"{type(cause).__name__}: {cause}"


def in_forks(function, count=1):
    """The outcome of `function(index)` in each of `count` processes, or None if it exited."""
    children = []
    for index in range(count):
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            os.write(writing, json.dumps(outcome(function, index), default=repr).encode())
            os._exit(0)
        os.close(writing)
        children.append((pid, reading))
    for pid, _ in children:
        os.waitpid(pid, 0)
    return [json.loads(os.read(reading, 2**16) or "null") for _, reading in children]


def run_trial(name):
    function, _, ranks, joined, _, environment = TRIALS[name]

    def run(rank):
        os.environ.update(environment, LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
        if joined:
            join()
        return function()

    os.chdir(tempfile.mkdtemp(dir=sys.argv[1]))
    return in_forks(run, ranks)


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    with installed(tmp_path_factory.mktemp("sdk")) as sdk:
        environment = {
            **os.environ,
            **SETTINGS,
            "PYTHONPATH": os.pathsep.join(sys.path),
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
            "TORCH_NEURONX_NEFF_CACHE_DIR": "cache",
        }
    command = [sys.executable, __file__, tmp_path_factory.mktemp("trials")]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        yield sdk, server


@pytest.mark.parametrize("name", TRIALS)
def test_trial(trials, name):
    (sdk, server), (_, expected, ranks, _, orders, _) = trials, TRIALS[name]
    sdk.order(**orders)
    earlier = len(sdk.events("refusal"))
    print(name, file=server.stdin, flush=True)
    outcomes = json.loads(server.stdout.readline())
    if isinstance(expected, str):
        if name == "waiting_for_the_device_without_a_meeting":  # its last rank exits
            assert outcomes.pop() is None
            ranks -= 1
        assert [str(outcome)[: len(expected)] for outcome in outcomes] == [expected] * ranks, outcomes
    else:
        assert outcomes == [expected] * ranks
    recorded = len(sdk.events("refusal")) > earlier
    assert recorded == (str(expected).startswith("RefusedError") or name == "early_exit_stores_nothing")


if __name__ == "__main__":
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # gloo prints to standard output
    torch.compile(write, backend="aot_eager")(torch.ones(3, 3), torch.ones(3))  # imports what a compile needs
    torch.compiler.reset()
    for line in sys.stdin:
        print(json.dumps(run_trial(line.strip())), file=results, flush=True)
