"""Checks the choices that shape a build, and fills in their defaults."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from qwen25_omni_neuron.backends.catalog import BACKENDS
from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.components.buckets import Buckets, ByKind, choose_buckets
from qwen25_omni_neuron.components.catalog import CATALOG
from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.validation import check_choice, check_whole

DTYPES = ("float32", "bfloat16")
MODEST_CACHE_TOKENS, MOST_CACHE_TOKENS = 2**15, 2**23
COMPONENTS = tuple(CATALOG)
SPEECH_COMPONENTS = tuple(name for name in CATALOG if CATALOG[name].for_speech)


def make_settings(
    config: ModelConfig,
    *,
    backend: str = "cpu",
    tensor_parallel_size: int | None = None,
    max_model_len: int | None = None,
    max_num_seqs: int | None = None,
    kv_cache_tokens: int | None = None,
    dtype: str = "bfloat16",
    speech_dtype: str | None = None,
    components: Sequence[str] | None = None,
    place: Mapping[str, str] | None = None,
    buckets: Mapping[str, Any] | None = None,
    compiler_flags: str | Mapping[str, str] | None = None,
    weight_layout: bool = True,
) -> Settings:
    """Checks each choice, and fills in those that follow from the model or from other choices."""
    place = by_component("place", place)
    check_choice("backend", backend, BACKENDS)
    for where in place.values():
        check_choice("back end", where, BACKENDS)
    if len(on_neuron := {name for name in (backend, *place.values()) if BACKENDS[name].on_neuron}) > 1:
        raise InputError(
            f"One build cannot use both {' and '.join(sorted(on_neuron))}, because their SDKs cannot be "
            "installed together. Name only one of them in --backend and --place.",
            code="invalid_option",
        )
    if on_neuron and any(BACKENDS[name].on_gpu for name in (backend, *place.values())):
        raise InputError(
            "One build cannot use both Trainium and a GPU. Name only one of them in --backend and --place.",
            code="invalid_option",
        )
    if tensor_parallel_size is None:
        tensor_parallel_size = max(BACKENDS[name].default_ranks for name in (backend, *place.values()))
    runs_on = {name: BACKENDS[place.get(name, backend)] for name in CATALOG}
    if max_num_seqs is None:  # a request needs both decoders, so the slower one decides
        max_num_seqs = min(runs_on[name].default_num_seqs for name in CATALOG if CATALOG[name].has_cache)
    if speech_dtype is None:  # whoever chooses float32 wants the reference's results
        speech_dtype = "float32" if dtype == "float32" else runs_on["dit"].default_speech_dtype()
    longest = config.prompt.max_position_embeddings
    max_model_len = min(8192, longest) if max_model_len is None else max_model_len
    check_whole("tensor_parallel_size", tensor_parallel_size, 1, 64)
    check_whole("max_model_len", max_model_len, 2, longest)
    check_whole("max_num_seqs", max_num_seqs, 1, 256)
    if kv_cache_tokens is None:
        kv_cache_tokens = max(MODEST_CACHE_TOKENS, max_num_seqs * max_model_len)
    else:
        check_whole("kv_cache_tokens", kv_cache_tokens, max_model_len, MOST_CACHE_TOKENS)
    check_choice("dtype", dtype, DTYPES)
    check_choice("speech_dtype", speech_dtype, DTYPES)
    check_choice("weight_layout", weight_layout, (True, False))
    defaults: dict[str, Any] = {}
    for name, component in CATALOG.items():
        defaults |= component.default_buckets(runs_on[name], int(max_model_len), int(max_num_seqs))
    defaults |= optional_defaults(backend, place, choose_buckets(defaults, buckets or {}))
    settings = Settings(
        backend=backend,
        tensor_parallel_size=int(tensor_parallel_size),
        max_model_len=int(max_model_len),
        max_num_seqs=int(max_num_seqs),
        kv_cache_tokens=int(kv_cache_tokens),
        dtype=dtype,
        speech_dtype=speech_dtype,
        components=_components(components, config),
        place={component: where for component, where in place.items() if where != backend},
        buckets=choose_buckets(defaults, buckets or {}),
        compiler_flags=_compiler_flags(compiler_flags),
        weight_layout=bool(weight_layout),
    )
    if settings.uses_gpu and settings.tensor_parallel_size > 1:
        raise InputError(
            "A model runs on one GPU, so tensor_parallel_size must be 1. To use more GPUs, serve a replica "
            "on each. For several ranks on the CPU, give --backend cpu.",
            code="invalid_option",
            option="tensor_parallel_size",
        )
    for name, component in CATALOG.items():
        if problem := component.bucket_problem(config.of(name), settings):
            raise InputError(problem, code="invalid_setting")
    return settings


def optional_defaults(backend: str, place: Mapping[str, str], buckets: Buckets) -> ByKind:
    """The default sizes of every optional kind of bucket, in a build whose other kinds are as given."""
    defaults: ByKind = {}
    for name, component in CATALOG.items():
        defaults |= component.optional_buckets(BACKENDS[place.get(name, backend)], buckets)
    return defaults


def by_component(option: str, value: Any) -> dict[str, str]:
    """Reads a setting that has a string for each component. One string stands for all of them."""
    if isinstance(value, str):
        return dict.fromkeys(COMPONENTS, value)
    value = {} if value is None else value
    if not isinstance(value, Mapping) or not all(isinstance(each, str) for each in value.values()):
        raise InputError(f"{option} must map components to strings, not {value!r}.", code="invalid_option")
    for component in value:
        check_choice("component", component, COMPONENTS)
    return dict(value)


def _components(chosen: Sequence[str] | None, config: ModelConfig) -> tuple[str, ...]:
    if chosen is None:
        return tuple(name for name in COMPONENTS if config.of(name))
    if isinstance(chosen, str):
        chosen = chosen.split(",")
    for name in chosen or [""]:
        check_choice("component", name, COMPONENTS)
    return tuple(name for name in COMPONENTS if name in chosen)


def _compiler_flags(given: Any) -> dict[str, str]:
    flags = by_component("compiler_flags", given)
    for text in flags.values():
        try:
            shlex.split(text)
        except ValueError as error:
            raise InputError(
                f"The compiler flags {text!r} cannot be read: {error}.", code="invalid_option"
            ) from error
    return {component: text for component, text in flags.items() if text.strip()}
