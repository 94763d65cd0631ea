"""The runtime of one process: its core, and the queue whose work and errors surface late."""

import atexit
import fcntl
import os
import sys
import threading
import time
from collections import deque

from torch_neuronx.bench import SITE, ordered, record, refusal

WITHOUT_A_DEVICE = (
    "NEURON_PLATFORM_TARGET_OVERRIDE",
    "NEURON_LOGICAL_NC_CONFIG",
    "NEURON_RT_FAKE_INSTANCE_TYPE",
)

# Each is slow or wasteful at its default.
SETTINGS = (
    "NEURON_RT_IO_RING_CACHE_SIZE",
    "NEURON_RT_XU_COMPUTE_MAX_QUEUED_REQUESTS",
    "TORCH_NEURONX_SEGMENT_ALLOCATOR_CONFIG",
)
CORES_IN_A_CHIP = 4

stream = threading.RLock()  # a core runs one thing at a time
world_size = None
has_failed = False  # until the host has heard of it. Meanwhile no graph runs.
_owner = None
_queue = deque()
_program = None  # the last one with collectives
_progress = []  # for each rank, a file that grows by a byte when it sees such a launch end
_launches = 0


def is_neuron_runtime_initialized():
    return _owner is not None


def compile_only():
    return os.environ.get("TORCH_NEURONX_COMPILE_ONLY") == "1"


def start(rank, size):
    """Takes this rank's core until the process ends."""
    global _owner, world_size
    if not {"LOCAL_RANK", "LOCAL_WORLD_SIZE"} <= set(os.environ):
        raise refusal("without LOCAL_RANK and LOCAL_WORLD_SIZE, the SDK looks up the host's name")
    core = _visible_core(int(os.environ["LOCAL_RANK"]))
    if core not in ordered("cores"):
        raise RuntimeError(f"The Neuron runtime did not start: this machine has no core {core}")
    _check_settings(core)
    os.environ["NEURON_RT_VISIBLE_CORES"] = str(core)
    _hold(f"core-{core}", f"two ranks on core {core}")
    if rank == 0 and (address := os.environ.get("NEURON_RT_ROOT_COMM_ID")):
        _hold(f"port-{address.rpartition(':')[2]}", f"two groups at NEURON_RT_ROOT_COMM_ID={address}")
    _owner, world_size = os.getpid(), size
    _progress[:] = [SITE / f"core-{core - rank + each}.progress" for each in range(size)]
    _progress[rank].write_bytes(b"")
    record("start", rank=rank, size=size, core=core)


def start_collectives(program):
    """Refuses a change of program while any rank may still be in the last, which would corrupt that rank."""
    global _program, _launches
    if _launches and program != _program and any(file.stat().st_size < _launches for file in _progress):
        raise refusal("an unfenced change between programs with collectives")
    _program, _launches = program, _launches + 1
    enqueue(_end_collectives)


def _end_collectives():
    rank = int(os.environ["LOCAL_RANK"])
    time.sleep(ordered("lag") * rank)
    with _progress[rank].open("ab") as file:
        file.write(b".")


def require_device():
    """Refuses device work in a process that may not do any."""
    if compile_only():
        if missing := [name for name in WITHOUT_A_DEVICE if name not in os.environ]:
            raise refusal(f"compiling without a device needs {missing}")
    elif _owner is None:
        raise refusal("device work before init_process_group")
    elif _owner != os.getpid():
        raise refusal("device work in a process that was forked after the runtime started")


def enqueue(work):
    """Leaves `work` until the host next waits for the device."""
    _queue.append(work)


def fail_later(error):
    global has_failed
    has_failed = True

    def fail():
        raise error

    enqueue(fail)


def drain():
    """Finishes all queued work, and raises the first error in it."""
    global has_failed
    errors = []
    with stream:
        has_failed = False
        while _queue:
            try:
                _queue.popleft()()
            except Exception as error:
                errors.append(error)
    if errors:
        raise errors[0]


def _check_settings(core):
    if os.environ.get("NEURON_RT_DISABLE_EXECUTION_BARRIER") == "1":
        raise refusal("the execution barrier is off")
    pinned_to = int(os.environ["LOCAL_RANK"]) // CORES_IN_A_CHIP
    if os.environ.get("NEURON_NUMA_PIN") != "0" and pinned_to != core // CORES_IN_A_CHIP:
        raise refusal("the rank is pinned to another chip's CPUs")
    if missing := [name for name in SETTINGS if name not in os.environ]:
        raise refusal(f"slow defaults: {missing}")


def _visible_core(local_rank):
    visible = os.environ.get("NEURON_RT_VISIBLE_CORES")
    if not visible:
        return local_rank
    if "," in visible:
        cores = [int(core) for core in visible.split(",")]  # so a list of ranges fails
    elif "-" in visible:
        first, last = map(int, visible.split("-"))
        cores = range(first, last + 1)
    else:
        return int(visible)
    if local_rank >= len(cores):
        raise RuntimeError(f"NEURON_RT_VISIBLE_CORES={visible} has no core for local rank {local_rank}")
    return cores[local_rank]


def _hold(name, clash):
    try:
        fcntl.flock(os.open(SITE / f"{name}.lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise refusal(clash) from None


@atexit.register
def _refuse_unfinished_work():
    """A process that is killed never gets here. It just loses the graphs that were still compiling."""
    if _queue:
        print(refusal("exiting before synchronize"), file=sys.stderr, flush=True)
        os._exit(1)
