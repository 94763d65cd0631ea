"""The `neuron-native` back end. `compile` fills PyTorch's and the SDK's caches, and `load` draws on them."""

import json
import shutil
from collections.abc import Mapping
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from qwen25_omni_neuron.backends.neuron import compiler, sdk
from qwen25_omni_neuron.backends.neuron.backend import OnNeuron
from qwen25_omni_neuron.backends.neuron_native import environment
from qwen25_omni_neuron.backends.protocol import CACHE, Graph, GraphSpec, RankWeights
from qwen25_omni_neuron.backends.ranks.group import RankGroup
from qwen25_omni_neuron.background import in_background
from qwen25_omni_neuron.errors import EngineError
from qwen25_omni_neuron.progress import Advance

CAPTURE_VERSION = 2  # raised whenever the same module is captured differently, which makes a build stale
ORIGIN = "origin.json"
TRACES = "aotautograd"  # the name of the folder in which PyTorch keeps what it has traced


class NativeBackend(OnNeuron):
    """Runs the graphs on Trainium through `torch.compile`, in one process for each core.

    It never uses the compiler's weight layout, because each graph would then keep its own copy of the
    weights.
    """

    _ranks: RankGroup | None = None

    @staticmethod
    def suits_machine() -> bool:
        return bool(sdk.devices()) and sdk.is_native()

    def toolchain(self, spec: GraphSpec, built: Mapping[str, Any] | None) -> dict[str, Any]:
        versions = {f"sdk.{name}": version for name, version in sdk.native_versions().items()}
        flags = {f"flags.{name}": value for name, value in self._flags(spec).items()}
        return versions | flags | {"capture_version": CAPTURE_VERSION, "regions": dict(spec.region_layers)}

    def compile(self, spec: GraphSpec, folder: Path, workdir: Path, advance: Advance) -> None:
        # New ranks, because the SDK writes to one folder, and only what it does not already hold in memory.
        (workdir / CACHE).mkdir(exist_ok=True)
        ranks = self._start(spec, environment.for_compiling(workdir))
        try:
            ranks.load(spec, spec.zero_weights)  # weights are inputs, so their values shape nothing
            for bucket in spec.buckets:
                try:
                    ranks.warm(spec, bucket, self._flags(spec))
                except EngineError as error:
                    raise compiler.native_failure(spec, workdir, error, bucket) from error
                advance()
            (ranks.scratch / TRACES).mkdir(exist_ok=True)
            _keep(ranks.scratch / TRACES, folder)
        finally:
            ranks.close()
        _keep(workdir / CACHE, folder)
        (folder / ORIGIN).write_text(json.dumps(environment.origin(), indent=1))

    def load(self, spec: GraphSpec, weights: RankWeights, folder: Path, advance: Advance) -> Graph:
        ranks = self._ranks = self._ranks or self._start(spec, {})
        # The files appear in the ranks' own caches, so a miss never writes to the compiled folder.
        for file in [*(folder / CACHE).rglob("*.neff"), *(folder / TRACES).glob("*/*")]:
            link = ranks.scratch / file.relative_to(folder)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(file)
        ranks.load(spec, weights, advance=advance)
        misses, warming = ranks.ask("cache_misses"), in_background(partial(self._warm, ranks, spec))
        finished = missed = False
        while not (finished or missed):  # a miss is reported as its compile begins, which may take minutes
            finished = bool(wait([warming], timeout=1).done)
            if missed := ranks.ask("cache_misses") != misses:
                self._progress.warn(_miss(spec, folder))
        warming.result()
        if operations := sorted(set().union(*ranks.ask("fallbacks"))):
            self._progress.warn(f"The Neuron SDK ran {', '.join(operations)} on the host, which is slow.")
        return partial(ranks.submit, spec)

    def problem(self) -> str | None:
        return self._ranks.problem() if self._ranks else None

    def close(self) -> None:
        if self._ranks is not None:
            self._ranks.close()

    def _warm(self, ranks: RankGroup, spec: GraphSpec) -> None:
        with self._progress.task(f"Warming {spec.component}", len(spec.buckets), "graphs") as advance:
            for bucket in spec.buckets:
                spec.check_finite(bucket, ranks.warm(spec, bucket, self._flags(spec)))
                advance()

    def _flags(self, spec: GraphSpec) -> dict[str, str]:
        return compiler.native_flags(self._extra_flags.get(spec.component, ""))

    def _start(self, spec: GraphSpec, variables: Mapping[str, str]) -> RankGroup:
        size, worker = spec.tensor_parallel_size, f"{__package__}.worker"
        variables = {**environment.for_ranks(size, self._chips, self._progress), **variables}
        start = partial(RankGroup, "neuron-native", worker, size, on_host=False)
        try:
            return start(variables)
        except EngineError as error:
            if renumbered := environment.with_host_cores(variables):
                with suppress(EngineError):
                    return start(renumbered)
            hint = f"Check that no other process has the cores {variables['NEURON_RT_VISIBLE_CORES']}."
            if not sdk.devices():
                hint = "This machine has no Neuron device, which neuron-native needs even to compile."
            raise EngineError(f"{error} {hint}", code=error.code) from error


def _keep(cache: Path, folder: Path) -> None:
    # Without their modes, since the SDK lets only the files' owner read them.
    shutil.copytree(cache, folder / cache.name, copy_function=shutil.copyfile)


def _miss(spec: GraphSpec, folder: Path) -> str:
    built, now = json.loads((folder / ORIGIN).read_text()), environment.origin()
    changes = [
        f"{key} was {was} and is now {now.get(key)}" for key, was in built.items() if was != now.get(key)
    ]
    cause = "; ".join(changes) or "a TORCH_NEURONX_ or NEURON_ variable differs from when it was compiled"
    return (
        f"At least one {spec.component} graph is not in the compiler cache, so it is compiled now, and "
        f"will be at every load. The likely cause: {cause}. To mend it, delete {folder}, and compile again."
    )
