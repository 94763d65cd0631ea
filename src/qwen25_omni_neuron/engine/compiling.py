"""`compile_model`: builds whatever a compiled folder lacks."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.checkpoint.folder import MANIFEST, UNFINISHED, CompiledFolder
from qwen25_omni_neuron.checkpoint.manifest import Manifest
from qwen25_omni_neuron.checkpoint.settings import Settings
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.engine.backends import backends_by_component
from qwen25_omni_neuron.engine.catalog import graph_spec
from qwen25_omni_neuron.engine.planning import check_replaceable, plan
from qwen25_omni_neuron.errors import CompiledModelError, InputError
from qwen25_omni_neuron.progress import Progress

NEARLY_FULL_BYTES = 16 << 20


def compile_model(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    backend: str | None = None,
    tensor_parallel_size: int | None = None,
    max_model_len: int | None = None,
    max_num_seqs: int | None = None,
    dtype: str | None = None,
    speech_dtype: str | None = None,
    components: Sequence[str] | None = None,
    place: Mapping[str, str] | None = None,
    buckets: Mapping[str, Any] | None = None,
    compiler_flags: str | Mapping[str, str] | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Compiles `model`, a checkpoint folder or a hub name, into the folder `output`, and returns that.

    A setting left at None keeps the value that `output` was last compiled with, or else takes its default.
    Only what is missing or stale is built, so an interrupted compile resumes.
    """
    chosen = {
        "backend": backend,
        "tensor_parallel_size": tensor_parallel_size,
        "max_model_len": max_model_len,
        "max_num_seqs": max_num_seqs,
        "dtype": dtype,
        "speech_dtype": speech_dtype,
        "components": components,
        "place": place,
        "buckets": buckets,
        "compiler_flags": compiler_flags,
    }
    given = {name: value for name, value in chosen.items() if value is not None}
    report, folder = Progress(progress), CompiledFolder(output)

    def prepare(report: Progress) -> tuple[ModelConfig, Settings, Manifest]:
        finished, unfinished = (_read(folder, name, overwrite) for name in (MANIFEST, UNFINISHED))
        previous = unfinished or finished
        pinned = previous.checkpoint.commit if previous and previous.checkpoint.name == model else None
        checkpoint = open_checkpoint(model, revision or pinned)
        settings, manifest = plan(checkpoint, given, previous, report)
        if finished and not overwrite:
            check_replaceable(finished, manifest)
        return checkpoint.config, settings, manifest

    try:
        if not folder.path.exists():
            prepare(Progress(False))  # so that a refusal leaves no empty folder behind
        with folder.claimed(report):
            _build(folder, *prepare(report), report)
    except OSError as error:
        raise _cannot_write(folder, error.strerror or str(error)) from error
    return folder.path


def _read(folder: CompiledFolder, name: str, overwrite: bool) -> Manifest | None:
    try:
        return folder.read(name)
    except CompiledModelError:
        if not overwrite:
            raise
        return None


def _build(
    folder: CompiledFolder, config: ModelConfig, settings: Settings, manifest: Manifest, report: Progress
) -> None:
    folder.begin(manifest)
    for name, backend in backends_by_component(settings, report).items():
        recipe, spec = manifest.components[name], graph_spec(name, config, settings)
        if folder.damage(name, recipe) is None:
            report.say(f"The {name} graphs are up to date.")
            continue
        with (
            report.task(
                f"Compiling {name} for {settings.backend_of(name)}", len(spec.buckets), "graphs"
            ) as advance,
            folder.building(name, recipe) as (graphs, workdir),
        ):
            try:
                backend.compile(spec, graphs, workdir, advance)
            except (CompiledModelError, RuntimeError) as error:
                # The compiler and TorchScript report a full disk as a failure of their own.
                if shutil.disk_usage(folder.path).free < NEARLY_FULL_BYTES:
                    raise _cannot_write(folder, "No space left on device") from error
                raise
    folder.finish(manifest)


def _cannot_write(folder: CompiledFolder, reason: str) -> InputError:
    return InputError(
        f"Cannot write to {folder.path}: {reason}. Make room or choose another folder, and compile again. "
        "Finished components are kept.",
        code="cannot_write",
    )
