"""`compile_model`: builds whatever a compiled folder lacks."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qwen25_omni_neuron.backends.cpu import host
from qwen25_omni_neuron.backends.cpu.backend import CpuBackend
from qwen25_omni_neuron.checkpoint.folder import CompiledFolder
from qwen25_omni_neuron.checkpoint.manifest import Manifest, Origin, as_json
from qwen25_omni_neuron.checkpoint.settings import DTYPES, Settings, make_settings
from qwen25_omni_neuron.checkpoint.source import Checkpoint, open_checkpoint
from qwen25_omni_neuron.checkpoint.tensors import TensorShapes
from qwen25_omni_neuron.engine.catalog import check_tensors, graph_spec, recipe
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.validation import check_choice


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
    buckets: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Path:
    """Compiles `model`, a checkpoint folder or a hub name, into the folder `output`, and returns that."""
    chosen = {
        "backend": backend,
        "tensor_parallel_size": tensor_parallel_size,
        "max_model_len": max_model_len,
        "max_num_seqs": max_num_seqs,
        "dtype": dtype,
        "speech_dtype": speech_dtype,
        "buckets": buckets,
    }
    options = {name: value for name, value in chosen.items() if value is not None}
    report, folder = Progress(progress), CompiledFolder(output)
    folder.check_writable()
    checkpoint = open_checkpoint(model)
    shapes = checkpoint.tensors().shapes()
    settings = _settings(checkpoint, shapes, options)
    for name in settings.components:
        check_tensors(name, checkpoint.config, settings, shapes)
    manifest = Manifest(
        Origin(checkpoint.name, None if checkpoint.commit else str(checkpoint.folder), checkpoint.commit),
        as_json(options),
        as_json(asdict(settings)),
        {name: recipe(name, checkpoint.config, settings) for name in settings.components},
    )
    try:
        with folder.locked(report):
            folder.begin(manifest)
            for name, wanted in manifest.components.items():
                spec = graph_spec(name, checkpoint.config, settings)
                with (
                    report.task(f"Compiling {name}", len(spec.buckets), "graphs") as advance,
                    folder.building(name, wanted) as partial,
                ):
                    CpuBackend().compile(spec, partial, advance)
            folder.finish(manifest)
    except OSError as error:
        raise InputError(f"Cannot write to {folder.path}: {error.strerror}.", code="cannot_write") from error
    return folder.path


def _settings(checkpoint: Checkpoint, shapes: TensorShapes, options: dict[str, Any]) -> Settings:
    dtype = options.get("dtype", "auto")
    check_choice("dtype", dtype, ("auto", *DTYPES))
    if dtype == "auto":
        float32_bytes = 4 * sum(map(math.prod, shapes.shapes.values()))
        dtype = (
            "float32" if not host.has_bfloat16() and float32_bytes < 0.7 * host.memory_bytes() else "bfloat16"
        )
    return make_settings(checkpoint.config, **{**options, "dtype": dtype})
