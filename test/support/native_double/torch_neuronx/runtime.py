"""The runtime of one process: its core, and the queue whose work and errors surface late."""

import atexit
import fcntl
import os
import sys
import threading
from collections import deque

from torch_neuronx.bench import SITE, ordered, record, refusal

WITHOUT_A_DEVICE = (
    "NEURON_PLATFORM_TARGET_OVERRIDE",
    "NEURON_LOGICAL_NC_CONFIG",
    "NEURON_RT_FAKE_INSTANCE_TYPE",
)

stream = threading.RLock()  # a core runs one thing at a time
world_size = None
has_failed = False  # until the host has heard of it. Meanwhile no graph runs.
_owner = None
_queue = deque()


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
    if core >= ordered("cores"):
        raise RuntimeError(f"The Neuron runtime did not start: this machine has no core {core}")
    os.environ["NEURON_RT_VISIBLE_CORES"] = str(core)
    _hold(f"core-{core}", f"two ranks on core {core}")
    if rank == 0 and (address := os.environ.get("NEURON_RT_ROOT_COMM_ID")):
        _hold(f"port-{address.rpartition(':')[2]}", f"two groups at NEURON_RT_ROOT_COMM_ID={address}")
    _owner, world_size = os.getpid(), size
    record("start", rank=rank, size=size, core=core)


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
