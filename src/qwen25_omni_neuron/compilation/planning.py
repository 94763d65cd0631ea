"""Decides what a compile builds: the user's options, over the folder's last settings, over the defaults."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Any

from qwen25_omni_neuron.backends.cpu import host
from qwen25_omni_neuron.backends.neuron import sdk
from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.checkpoint.source import Checkpoint, Origin
from qwen25_omni_neuron.compilation.backends import backends_by_component
from qwen25_omni_neuron.compilation.catalog import check_tensors, graph_spec, recipe
from qwen25_omni_neuron.compilation.manifest import Manifest, as_json, differences
from qwen25_omni_neuron.compilation.memory import check_fits
from qwen25_omni_neuron.components.buckets import VISION_BUCKETS
from qwen25_omni_neuron.components.settings import DTYPES, Settings, by_component, make_settings
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.validation import check_choice


def plan(
    checkpoint: Checkpoint, given: dict[str, Any], previous: Manifest | None, progress: Progress
) -> tuple[Settings, Manifest]:
    """Refuses, before any graph is built, all that can be known to fail."""
    options = _inherited(previous.settings, given, progress) if previous else dict(given)
    if "backend" not in options:
        options["backend"] = "neuron" if sdk.devices() else "cpu"
        if options["backend"] == "cpu":
            progress.say(
                "Compiling for the cpu back end, because this machine has no Neuron device (/dev/neuron*)."
            )
    config, shapes = checkpoint.config, checkpoint.tensors().shapes()
    options["dtype"] = _dtype(options, sum(map(math.prod, shapes.shapes.values())))
    settings = make_settings(config, **options)
    for name in settings.components:
        if config.of(name) is None:
            raise InputError(
                f"{checkpoint.name} holds the Thinker alone, so it has no {name}. Compile the whole "
                "model and load it with --weights, or compile with --components thinker,vision,audio.",
                code="wrong_checkpoint",
            )
        check_tensors(name, config, settings, shapes)
    check_fits(config, settings)
    backends = backends_by_component(settings, progress)
    return settings, Manifest(
        Origin(checkpoint.name, None if checkpoint.commit else str(checkpoint.folder), checkpoint.commit),
        as_json(asdict(settings)),
        {
            name: recipe(name, config, settings, backends[name], compiling=True)
            for name in settings.components
        },
    )


def check_replaceable(finished: Manifest, planned: Manifest) -> None:
    """A build can take hours, and one made elsewhere may be impossible to make again here."""

    def toolchain(manifest: Manifest) -> dict[str, Any]:
        recipes = manifest.components.values()
        return {key: value for recipe in recipes for key, value in recipe.items() if key.startswith("sdk.")}

    old, new = toolchain(finished), toolchain(planned)
    changes = differences({"backend": finished.settings["backend"]}, {"backend": planned.settings["backend"]})
    changes += differences(old, new) if old and new else []
    if changes:
        raise InputError(
            f"That folder holds a finished build, and {'; '.join(changes)}. "
            "Add --overwrite to replace it, or choose another folder.",
            code="needs_overwrite",
        )


def loadable_components(finished: Manifest | None, planned: Manifest) -> set[str]:
    """What the folder offers now: nothing, where an upgrade of the package or the SDK has left it stale."""
    if finished is None:
        return set()
    for name, built in finished.components.items():
        now = planned.components.get(name, {})
        versions = [key for key in built if key.startswith("sdk.")]
        if versions and any(now.get(key, built[key]) != built[key] for key in (*versions, "graph_version")):
            return set()
    return set(finished.components)


def buckets_without(
    failed: Collection[str], name: str, config: ModelConfig, settings: Settings
) -> dict[str, list[Any]] | None:
    """The kinds of bucket to give anew so as to leave out the `failed` graphs, or None if one is needed."""

    def is_a_failed_graph(kind: str, size: Any) -> bool:
        others = tuple(other for other in getattr(settings.buckets, kind) if other != size)
        # Without the layout, since that needs a decode bucket and there may now be none.
        fewer = replace(settings, buckets=replace(settings.buckets, **{kind: others}), weight_layout=False)
        return not set(failed) <= graph_spec(name, config, fewer).buckets.keys()

    before = asdict(settings.buckets)
    after = {kind: [size for size in before[kind] if not is_a_failed_graph(kind, size)] for kind in before}
    try:
        make_settings(config, **{**asdict(settings), "buckets": after})
    except InputError:
        return None
    return {kind: sizes for kind, sizes in after.items() if len(sizes) < len(before[kind])} or None


def _inherited(previous: dict[str, Any], given: dict[str, Any], progress: Progress) -> dict[str, Any]:
    def changed(*names: str) -> bool:
        return any(given.get(name, previous[name]) != previous[name] for name in names)

    kept = dict(previous)
    if changed("backend"):
        progress.say("The back end changes, so tp, dtype, place and compiler flags return to their defaults.")
        for name in ("tensor_parallel_size", "dtype", "place", "compiler_flags"):
            del kept[name]
        if tuple(kept["buckets"].get("vision", ())) in VISION_BUCKETS.values():
            kept["buckets"] = {kind: sizes for kind, sizes in kept["buckets"].items() if kind != "vision"}
    if changed("max_model_len", "max_num_seqs"):
        progress.say("The cache changes, so the Thinker's and the Talker's buckets return to their defaults.")
        kept["buckets"] = {
            kind: sizes
            for kind, sizes in kept["buckets"].items()
            if not kind.startswith(("thinker", "talker"))
        }
    options = {**kept, **given}
    for name in ("place", "compiler_flags"):
        options[name] = {**kept.get(name, {}), **by_component(name, given.get(name))}
    if isinstance(given.get("buckets"), Mapping):
        options["buckets"] = {**kept["buckets"], **given["buckets"]}
    return options


def _dtype(options: dict[str, Any], parameters: int) -> str:
    dtype = options.get("dtype", "auto")
    check_choice("dtype", dtype, ("auto", *DTYPES))
    if dtype != "auto":
        return dtype
    float32_fits = 4 * parameters < 0.7 * host.memory_bytes()
    return (
        "float32" if options["backend"] == "cpu" and not host.has_bfloat16() and float32_fits else "bfloat16"
    )
