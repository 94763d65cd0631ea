"""Joins the components to a build's settings: their back ends, their graphs and their recipes."""

from dataclasses import asdict

from qwen25_omni_neuron.backends.catalog import BACKENDS, for_installed_sdk
from qwen25_omni_neuron.backends.protocol import Backend, Chips, GraphSpec
from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.compilation.manifest import Recipe, as_json, differences
from qwen25_omni_neuron.components.catalog import CATALOG
from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.errors import CompiledModelError
from qwen25_omni_neuron.progress import Progress


def backends_by_component(
    settings: Settings, progress: Progress, chips: Chips | None = None
) -> dict[str, Backend]:
    """Returns each component's back end. Components on the same back end share one instance."""
    by_name = {name: kind(settings.compiler_flags, chips, progress) for name, kind in BACKENDS.items()}
    return {component: by_name[settings.backend_of(component)] for component in settings.components}


def check_sdk(settings: Settings, compile_command: str) -> None:
    """Refuses a build for the other Neuron SDK, with the command that rebuilds it for this one."""
    for built in map(settings.backend_of, settings.components):
        if (here := for_installed_sdk(built)) != built:
            raise CompiledModelError(
                f"This folder was compiled for the {built} back end, but the Neuron SDK that is installed "
                f"here is that of {here}. Use the environment that compiled it, or rebuild it for {here}, "
                f"with the same settings: {compile_command} --overwrite",
                code="stale_build",
            )


def graph_spec(name: str, config: ModelConfig, settings: Settings) -> GraphSpec:
    """Describes a component's graphs under these settings."""
    return CATALOG[name].spec(config.of(name), settings)


def recipe(
    name: str, config: ModelConfig, settings: Settings, backend: Backend, built: Recipe | None = None
) -> Recipe:
    """Lists all that shapes a component's graphs. Give `built`, the stored recipe, when loading."""
    spec = graph_spec(name, config, settings)
    cache = {"max_model_len": settings.max_model_len, "max_num_seqs": settings.max_num_seqs}
    if backend.stores_graphs:  # the other back ends make their cache at each load
        cache["kv_cache_tokens"] = settings.kv_cache_tokens
    # Only the host reads rotary settings and token ids, so a fine-tune may change them.
    shape = {
        f"model.{key}": value
        for key, value in asdict(config.of(name)).items()
        if not key.startswith(("rope_", "mrope_", "tts_", "enc_"))
    }
    return as_json(
        {
            "backend": settings.backend_of(name),
            **backend.toolchain(spec, built),
            "graph_version": CATALOG[name].graph_version,
            "tensor_parallel_size": settings.ranks_of(name),
            "dtype": settings.dtype_name(name),
            "buckets": list(spec.buckets),
            **(cache if CATALOG[name].has_cache else {}),
            **shape,
        }
    )


def changes_since(
    built: Recipe, name: str, config: ModelConfig, settings: Settings, backend: Backend
) -> list[str]:
    """Lists the reasons why a component's stored graphs cannot be loaded here. It is empty if they can."""
    wanted = recipe(name, config, settings, backend, built)
    if built.get("graph_version") == wanted["graph_version"]:
        return differences(built, wanted)
    # Another release has its own flags too, and listing them all would bury the reason.
    its_own = ("graph_version", "flags", "kv_cache_tokens")
    others = [each for each in differences(built, wanted) if not each.startswith(its_own)]
    return ["they were built by another release of this package"] * backend.stores_graphs + others
