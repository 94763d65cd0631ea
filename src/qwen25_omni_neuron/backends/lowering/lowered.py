"""Lowers a component in a process of its own, since a graph that breaks the contract can crash torch-xla."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sysconfig
import tempfile
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from qwen25_omni_neuron.backends.lowering.hlo import Instruction, entry_instructions
from qwen25_omni_neuron.backends.pipe import start_worker
from qwen25_omni_neuron.backends.protocol import GraphSpec, TensorSpec
from qwen25_omni_neuron.errors import EngineError, InputError

NEURON_GELU = "AwsNeuronGelu"  # the custom call that F.gelu becomes once the SDK is imported


@dataclass(frozen=True)
class LoweredGraph:
    """One bucket of rank 0. Its results are the module's outputs, then the new `states`."""

    component: str
    bucket: str
    proto: bytes
    text: str
    inputs: tuple[int, ...]  # each input's HLO parameter number, or -1 where it is unused
    tensors: dict[str, int]  # the same for weights and states, by dotted path
    constants: dict[int, Tensor]  # the other parameters: Python scalars and the collectives' token
    states: dict[str, TensorSpec]  # the buffers that were assigned anew, and what they became
    written_in_place: tuple[str, ...]
    splits_by_list: bool  # `split` got a list of sizes, which gives wrong data and leaves no sign in the HLO

    @cached_property
    def instructions(self) -> dict[str, Instruction]:
        """The main computation's instructions, by name."""
        return entry_instructions(self.text)

    def find(self, opcode: str) -> list[Instruction]:
        """The instructions with this opcode."""
        return [each for each in self.instructions.values() if each.opcode == opcode]


def _require_torch_xla() -> None:
    cure = "Install this package with its `lower` extra: pip install '.[lower]'."
    if not (installed := importlib.metadata.version("torch")).startswith("2.9."):
        raise InputError(
            f"Lowering needs torch-xla 2.9, which does not run on this PyTorch, {installed}. So that PyTorch "
            f"is not replaced, make another environment with Python 3.11 to 3.13. {cure}",
            code="missing_package",
        )
    if importlib.util.find_spec("torch_xla") is None:
        raise InputError(f"Lowering needs torch-xla. {cure}", code="missing_package")


def lower(specs: Sequence[GraphSpec]) -> Generator[LoweredGraph, None, None]:
    """Yields the HLO of every bucket of each spec, in order. It needs no weights."""
    _require_torch_xla()
    libraries = [os.environ.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR")]
    environment = {
        # The caller's own XLA_ variables could change the graphs, as XLA_USE_BF16 does.
        **{name: value for name, value in os.environ.items() if not name.startswith("XLA_")},
        "PJRT_DEVICE": "CPU",
        "XLA_DISABLE_FUNCTIONALIZATION": "1",  # as the Neuron SDK sets it
        "XLA_ALWAYS_ALLREDUCE": "1",  # or all-reduces vanish from a one-process graph
        "LD_LIBRARY_PATH": ":".join(filter(None, libraries)),  # torch-xla links to libpython
    }
    with tempfile.TemporaryFile() as log:
        worker = "qwen25_omni_neuron.backends.lowering.worker"
        process, (pipe,) = start_worker(worker, 1, environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            for spec in specs:
                for bucket in spec.buckets:
                    try:
                        pipe.send((spec, bucket))
                        graph = pipe.receive()
                    except (EOFError, OSError):
                        process.wait()
                        log.seek(0)
                        last_line = log.read().decode(errors="replace").strip().split("\n")[-1]
                        raise EngineError(
                            f"torch-xla could not lower {spec.component} {bucket} "
                            f"(exit status {process.returncode}): {last_line}",
                            code="lowering_failed",
                        ) from None
                    yield graph
        finally:
            pipe.close()
            process.kill()
            process.wait()
