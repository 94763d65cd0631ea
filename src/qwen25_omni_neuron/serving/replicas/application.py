"""The Ray Serve application, for `serve run`, a config file and `qwen25-omni serve --replicas`."""

import os
from dataclasses import fields
from typing import Any

import ray
from pydantic import TypeAdapter, ValidationError
from ray import serve
from ray.serve.config import RequestRouterConfig

from qwen25_omni_neuron.backends.catalog import BACKENDS
from qwen25_omni_neuron.compilation.folder import CompiledFolder
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.replicas.cores import cores_for
from qwen25_omni_neuron.serving.replicas.front import Front
from qwen25_omni_neuron.serving.replicas.replica import Replica
from qwen25_omni_neuron.serving.replicas.resources import GPU, NEURON_CORES, Needs, count_replicas
from qwen25_omni_neuron.serving.replicas.routing import HolderFirst
from qwen25_omni_neuron.serving.replicas.shared_state import REPORT_SECONDS, SharedState
from qwen25_omni_neuron.validation import check_choice, check_whole

UNLIMITED = 100_000  # requests per deployment, so that clients meet our limits and not Ray's


def build(args: dict[str, Any]) -> serve.Application:
    """Makes the application. `args` has the fields of `ServerConfig`, `replicas` and `threads`."""
    settings = {"api_key": os.environ.get("QWEN25_OMNI_API_KEY"), **args}
    replicas, threads = settings.pop("replicas", 1), settings.pop("threads", None)
    for name in settings:
        check_choice("argument", name, [field.name for field in fields(ServerConfig)])
    if "compiled" not in settings:
        raise InputError("Name the compiled folder, as in compiled=/models/omni.", code="invalid_option")
    for name in ("allowed_folders", "allowed_hosts"):
        if isinstance(settings.get(name), str):
            settings[name] = (settings[name],)
    scalars = (int, int | None, float, float | None, bool, bool | None)
    for field in fields(ServerConfig):  # `serve run` passes every value as text
        if field.type in scalars and isinstance(settings.get(field.name), str):
            settings[field.name] = _from_text(field.name, field.type, settings[field.name])
    return application(ServerConfig(**settings), replicas, None if threads is None else int(threads))


def _from_text(name: str, kind: Any, text: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(text)
    except ValidationError as error:
        raise InputError(f"{name}: {error.errors()[0]['msg']}.", code="invalid_option", option=name) from None


def application(config: ServerConfig, replicas: int | str, threads: int | None = None) -> serve.Application:
    """Wires the deployments. `threads` is for each replica; by default a host's are shared equally."""
    if threads is not None:
        check_whole("threads", threads, 1, 4096)
    needs = needs_of(config)
    count = count_replicas(replicas, needs, ray.cluster_resources() if ray.is_initialized() else {})
    common: dict[str, Any] = {
        "max_ongoing_requests": UNLIMITED,
        "graceful_shutdown_timeout_s": config.drain_seconds,
        "health_check_period_s": REPORT_SECONDS,
        "logging_config": {"enable_access_log": False},
        "ray_actor_options": {"num_cpus": 0},
    }
    shared = serve.deployment(SharedState, **common).bind()
    engines = serve.deployment(Replica, **common).options(
        num_replicas=count,
        request_router_config=RequestRouterConfig(request_router_class=HolderFirst),  # type: ignore[arg-type]
        ray_actor_options={
            "num_cpus": 0,
            "num_gpus": needs.get(GPU, 0),  # Ray refuses this one among the `resources`
            "resources": {name: each for name, each in needs.items() if name != GPU},
        },
    )
    front = serve.deployment(serve.ingress()(Front), **common)
    return front.bind(config, engines.bind(config, shared, needs, count, threads), shared)


def needs_of(config: ServerConfig) -> Needs:
    """Counts the NeuronCores and GPUs of one replica: none for a `cpu` build."""
    if config.load_options.get("chips") is not None:
        raise InputError("Ray chooses each replica's chips. Leave out --chips.", code="invalid_option")
    settings = CompiledFolder(config.compiled).manifest().settings
    names = (settings["backend"], *settings["place"].values())
    for name in names:
        check_choice("back end", name, BACKENDS)
    needs = {}
    if any(BACKENDS[name].on_neuron for name in names):
        needs[NEURON_CORES] = cores_for(settings["tensor_parallel_size"])
    if any(BACKENDS[name].on_gpu for name in names):
        needs[GPU] = 1
    return needs
