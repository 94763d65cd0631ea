"""`compile_model`: builds whatever a compiled folder lacks."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from qwen25_omni_neuron.backends.protocol import Backend, BucketsFailedError, GraphSpec
from qwen25_omni_neuron.checkpoint.adapting import Warn, adapted
from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.compilation.folder import MANIFEST, UNFINISHED, CompiledFolder
from qwen25_omni_neuron.compilation.manifest import Manifest, Recipe
from qwen25_omni_neuron.compilation.planning import (
    buckets_without,
    check_replaceable,
    loadable_components,
    plan,
    with_buckets,
)
from qwen25_omni_neuron.compilation.recipes import CATALOG, backends_by_component, graph_spec
from qwen25_omni_neuron.components.buckets import format_sizes
from qwen25_omni_neuron.components.protocol import Settings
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
    kv_cache_tokens: int | None = None,
    dtype: str | None = None,
    speech_dtype: str | None = None,
    components: Sequence[str] | None = None,
    place: Mapping[str, str] | None = None,
    buckets: Mapping[str, Any] | None = None,
    compiler_flags: str | Mapping[str, str] | None = None,
    weight_layout: bool | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Compiles `model`, a checkpoint folder or a hub name, into the folder `output`, and returns that.

    A setting left at None keeps the value that `output` was last compiled with, or else takes its default.
    Only what is missing or stale is built, so an interrupted compile resumes.
    """
    arguments = locals()  # each field of Settings is an argument of the same name
    given = {each.name: arguments[each.name] for each in fields(Settings) if arguments[each.name] is not None}
    report, folder = Progress(progress), CompiledFolder(output)

    def prepare(report: Progress, warn: Warn) -> tuple[ModelConfig, Settings, Manifest, set[str]]:
        finished, unfinished = (_read(folder, name, overwrite) for name in (MANIFEST, UNFINISHED))
        previous = unfinished or finished
        pinned = previous.checkpoint.commit if previous and previous.checkpoint.name == model else None
        # An adapter shapes no graph, but one that would be refused at load should cost no compile.
        checkpoint = adapted(open_checkpoint(model, revision or pinned), warn)
        settings, manifest = plan(checkpoint, given, previous, report)
        if finished and not overwrite:
            check_replaceable(finished, manifest)
        return checkpoint.config, settings, manifest, loadable_components(finished, manifest)

    try:
        if not folder.path.exists():
            prepare(Progress(False), lambda _: None)  # so that a refusal leaves no empty folder behind
        with folder.claimed(report):
            _build(folder, *prepare(report, report.warn), report)
    except KeyboardInterrupt:
        report.say("Stopped. Finished components are kept, and the same command resumes.")
        raise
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
    folder: CompiledFolder,
    config: ModelConfig,
    settings: Settings,
    manifest: Manifest,
    loadable: set[str],
    report: Progress,
) -> None:
    folder.write(UNFINISHED, manifest)  # the previous build stays whole and loadable
    backends, wanted = backends_by_component(settings, report), settings.buckets
    command = folder.compile_command(manifest.checkpoint)
    done = [name for name in backends if folder.damage(name, manifest.components[name]) is None]
    for name in done:
        report.say(f"The {name} graphs are up to date.")
    todo = [name for name in backends if name not in done]
    for name in sorted(todo, key=lambda name: CATALOG[name].compile_last):
        # What is finished can be used at once, unless that would take away part of an earlier build.
        usable = list(done) if done and loadable <= set(done) else []
        if usable:
            folder.write(MANIFEST, manifest.limited_to(usable))
        folder.failure_log(name).unlink(missing_ok=True)
        while name not in done:
            spec = graph_spec(name, config, settings)
            try:
                _compile(folder, backends[name], spec, manifest.components[name], report)
                done.append(name)
            except BucketsFailedError as error:
                fewer = buckets_without(error.buckets, name, config, settings)
                if not (fewer and error.spares_the_plain_graphs(spec)):
                    lines = [str(error), *_cures(command, name, fewer)]
                    lines += [f"Already finished and ready to use: {', '.join(usable)}."] if usable else []
                    raise CompiledModelError("\n".join(lines), code=error.code) from error
                retry = f"{command} {_flags({kind: getattr(wanted, kind) for kind in fewer})}"
                _report_left_out(error, name, retry, folder.failure_log(name), report)
                settings, manifest = with_buckets(fewer, name, config, settings, manifest)
                folder.write(UNFINISHED, manifest)  # so that a resumed compile does not try them again
    folder.finish(manifest)


def _compile(
    folder: CompiledFolder, backend: Backend, spec: GraphSpec, recipe: Recipe, report: Progress
) -> None:
    label = f"Compiling {spec.component} for {recipe['backend']}"
    with (
        report.task(label, len(spec.buckets), "graphs") as advance,
        folder.building(spec.component, recipe) as (graphs, workdir),
    ):
        try:
            backend.compile(spec, graphs, workdir, advance)
        except (BucketsFailedError, RuntimeError) as error:
            # The compiler and TorchScript report a full disk as a failure of their own.
            if shutil.disk_usage(folder.path).free < NEARLY_FULL_BYTES:
                raise _cannot_write(folder, "No space left on device") from error
            raise


def _report_left_out(error: BucketsFailedError, name: str, retry: str, log: Path, report: Progress) -> None:
    warning = (
        f"The optional {name} graph {', '.join(error.buckets)} did not compile, so it is left out. The plain "
        f"graphs serve instead, in more calls. The reason is in {log}. To try it again: {retry}"
    )
    with log.open("a") as file:
        print(warning, error.with_logs(), sep="\n", file=file)
    report.warn(warning)


def _cures(command: str, name: str, fewer: dict[str, list[Any]] | None) -> Iterator[str]:
    if fewer:
        yield f"To go on without it: {command} {_flags(fewer)}"
    yield f"To run {name} on the host: {command} --place {name}=cpu"
    yield "Other --buckets or --compiler-flags may also help."


def _flags(buckets: dict[str, Any]) -> str:
    return " ".join(f"--buckets {kind}={format_sizes(sizes)}" for kind, sizes in buckets.items())


def _cannot_write(folder: CompiledFolder, reason: str) -> InputError:
    return InputError(
        f"Cannot write to {folder.path}: {reason}. Make room or choose another folder, and compile again. "
        "Finished components are kept.",
        code="cannot_write",
    )
