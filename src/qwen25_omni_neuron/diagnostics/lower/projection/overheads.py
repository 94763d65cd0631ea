"""What surrounds a graph's own work: its launches, fences and copies, and the host's time between calls.

docs/projection.md gives the sources of the launch, transfer, handover and engine costs. TENSOR_SECONDS,
MEETING_SECONDS and COPY_SECONDS are assumed.
"""

from dataclasses import dataclass
from itertools import pairwise

from qwen25_omni_neuron.backends.neuron_native.capture import functional_collectives
from qwen25_omni_neuron.backends.neuron_native.packing import uploads
from qwen25_omni_neuron.backends.neuron_native.programs import plan_of
from qwen25_omni_neuron.backends.protocol import GraphSpec
from qwen25_omni_neuron.diagnostics.lower.projection.costs import SLOWDOWN, Range, Workload, fitted_seconds

LAUNCH_SECONDS = Range(0.20e-3, 1.04e-3)  # of a program with collectives
PLAIN_LAUNCH_SECONDS = Range(0.09e-3, 0.15e-3)
TENSOR_SECONDS = Range(1e-6, 3e-6)  # Python visits each input of a launch, and the weights are inputs
WAIT_SECONDS = Range(0, 0.31e-3)  # what a launch costs more when it is waited for
MEETING_SECONDS = Range(0.05e-3, 0.3e-3)
COPY_SECONDS = Range(0.02e-3, 0.1e-3)
UPLOAD_BYTES_A_SECOND = Range(12.8e9, 3.2e9)  # to each core. At worst the four take turns.
DOWNLOAD_BYTES_A_SECOND = Range(3.6e9, 3.6e9)

# The device waits this long between two queued calls, for rank processes or for a thread to pass them on.
PROCESS_HANDOVER_SECONDS = Range(0.45e-3, 0.9e-3)
THREAD_HANDOVER_SECONDS = Range(0.1e-3, 0.2e-3)
# The engine's time from the end of a call to the next one that needs its result.
ENGINE_CALL_SECONDS = Range(0.9e-3, 1.8e-3)
ENGINE_ROW_SECONDS = Range(0.3e-3, 0.6e-3)
ENGINE_BYTES_A_SECOND = Range(3e9, 1.5e9)


@dataclass(frozen=True)
class Launches:
    """What one call of a graph asks of a `neuron-native` rank."""

    launches: int
    plain_launches: int  # those of them that hold no collective
    fences: int  # when it follows a call of the same graph
    tensors: int  # that its launches take
    uploads: int
    programs: frozenset[int]  # a hash of each


def launches_of(spec: GraphSpec) -> dict[str, Launches]:
    """Counts each bucket's launches, fences and uploads, from the plan that a rank follows."""
    module, counts = spec.build(functional_collectives(spec.tensor_parallel_size, "world")), {}
    for bucket, inputs in spec.buckets.items():
        launches = plan_of(module, spec, bucket).launches
        fenced = [each.program for each in launches if each.program.has_collectives]
        counts[bucket] = Launches(
            launches=len(launches),
            plain_launches=len(launches) - len(fenced),
            fences=sum(last != following for last, following in pairwise(fenced + fenced[:1])),
            tensors=sum(len(each.takes) for each in launches),
            uploads=uploads(inputs),
            programs=frozenset(hash(each.program) for each in launches),
        )
    return counts


@dataclass(frozen=True)
class CallTime:
    """The parts of one call's time, at one end of the ranges."""

    work: float  # the graph's own
    launches: float
    fences: float
    copies: float
    handover: float
    change: float  # one more fence, if the call before it was of another graph
    engine: float  # the device can run another call meanwhile, if there is one

    @property
    def seconds(self) -> float:
        """How long it holds the device, when it follows a call of the same graph."""
        return self.work + self.launches + self.fences + self.copies + self.handover


def call_time(work: Workload, native: Launches | None, end: int) -> CallTime:
    """Projects a call at best (0) or at worst (1). Without `native`, it is for the `neuron` back end."""
    copies = work.uploaded / UPLOAD_BYTES_A_SECOND[end] + work.downloaded / DOWNLOAD_BYTES_A_SECOND[end]
    engine = ENGINE_CALL_SECONDS[end] + (work.uploaded + work.downloaded) / ENGINE_BYTES_A_SECOND[end]
    # Any cost for each call in the fit is NxD's launch, which the other back end does not pay.
    own = fitted_seconds(work, launched=native is None)[end] * SLOWDOWN[end]
    if native is None:
        return CallTime(own, 0, 0, copies, THREAD_HANDOVER_SECONDS[end], 0, engine)
    collective = native.launches - native.plain_launches
    launches = collective * LAUNCH_SECONDS[end] + native.plain_launches * PLAIN_LAUNCH_SECONDS[end]
    # A graph of several programs has its first fence counted already.
    changes = bool(collective and not native.fences)
    return CallTime(
        work=own,
        launches=launches + native.tensors * TENSOR_SECONDS[end] + WAIT_SECONDS[end],
        fences=native.fences * (WAIT_SECONDS[end] + MEETING_SECONDS[end]),
        copies=copies + (native.uploads + 1) * COPY_SECONDS[end],
        handover=PROCESS_HANDOVER_SECONDS[end],
        change=changes * MEETING_SECONDS[end],
        engine=engine,
    )
