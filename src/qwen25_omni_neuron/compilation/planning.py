"""Decides what a compile builds: the user's options, over the folder's last settings, over the defaults."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from itertools import product
from typing import Any

from qwen25_omni_neuron.backends.catalog import BACKENDS, for_installed_sdk
from qwen25_omni_neuron.backends.protocol import FEW_SEQS
from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.checkpoint.source import Checkpoint, Origin
from qwen25_omni_neuron.compilation.manifest import Manifest, as_json, differences
from qwen25_omni_neuron.compilation.memory import check_fits, has_room_for_slots, with_default_cache
from qwen25_omni_neuron.compilation.recipes import backends_by_component, recipe
from qwen25_omni_neuron.components.buckets import choose_buckets
from qwen25_omni_neuron.components.catalog import CATALOG
from qwen25_omni_neuron.components.settings import (
    DTYPES,
    Settings,
    by_component,
    make_settings,
    optional_defaults,
)
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.validation import check_choice


def plan(
    checkpoint: Checkpoint, given: dict[str, Any], previous: Manifest | None, progress: Progress
) -> tuple[Settings, Manifest]:
    """Works out the settings and the manifest. What is sure to fail is refused before any graph is built."""
    options = (
        _inherited(_on_this_sdk(previous.settings, progress), given, progress) if previous else dict(given)
    )
    if "backend" not in options:
        options["backend"] = next(name for name, backend in BACKENDS.items() if backend.suits_machine())
        if not (chosen := BACKENDS[options["backend"]]).on_neuron:
            gpu = "but PyTorch sees a GPU" if chosen.on_gpu else "and PyTorch sees no GPU"
            reason = f"this machine has no Neuron device (/dev/neuron*), {gpu}"
            progress.say(f"Compiling for the {options['backend']} back end, because {reason}.")
    config, shapes = checkpoint.config, checkpoint.tensors().shapes()
    check_choice("backend", options["backend"], BACKENDS)
    check_choice("dtype", options.setdefault("dtype", "auto"), ("auto", *DTYPES))
    if options["dtype"] == "auto":
        parameters = sum(map(math.prod, shapes.shapes.values()))
        options["dtype"] = BACKENDS[options["backend"]].default_dtype(parameters)
    settings = settings_for_device(checkpoint, options, progress)
    for name in settings.components:
        CATALOG[name].check_tensors(config, shapes)
    check_fits(config, settings)
    backends = backends_by_component(settings, progress)
    return settings, Manifest(
        Origin(checkpoint.name, None if checkpoint.commit else str(checkpoint.folder), checkpoint.commit),
        as_json(asdict(settings)),
        {name: recipe(name, config, settings, backend) for name, backend in backends.items()},
    )


def settings_for_device(checkpoint: Checkpoint, options: Mapping[str, Any], progress: Progress) -> Settings:
    """Makes the settings. Unless `options` has them, the slots and the cache follow the device's memory."""
    config, tokens = checkpoint.config, options.get("kv_cache_tokens")
    settings = make_settings(config, **options)
    _check_has_components(checkpoint, settings)
    can_give_way = "max_num_seqs" not in options and settings.max_num_seqs > FEW_SEQS
    if can_give_way and not has_room_for_slots(config, settings, tokens):
        progress.say(
            f"The device has too little memory for {settings.max_num_seqs} requests at once, "
            f"so --max-num-seqs is {FEW_SEQS}."
        )
        settings = make_settings(config, **options, max_num_seqs=FEW_SEQS)
    return with_default_cache(config, settings) if tokens is None else settings


def _check_has_components(checkpoint: Checkpoint, settings: Settings) -> None:
    """Refuses settings that name a speech component for a Thinker saved alone."""
    for name in settings.components:
        if checkpoint.config.of(name) is None:
            raise InputError(
                f"{checkpoint.name} holds the Thinker alone, so it has no {name}. Compile the whole "
                "model and load it with --weights, or compile with --components thinker,vision,audio.",
                code="wrong_checkpoint",
            )


def check_replaceable(finished: Manifest, planned: Manifest) -> None:
    """Refuses to replace a build of another back end or SDK, which may be impossible to make again here."""

    def toolchain(manifest: Manifest) -> dict[str, Any]:
        recipes = manifest.components.values()
        return {key: value for recipe in recipes for key, value in recipe.items() if key.startswith("sdk.")}

    old, new = toolchain(finished), toolchain(planned)
    changes = differences({"backend": finished.settings["backend"]}, {"backend": planned.settings["backend"]})
    changes = changes or (differences(old, new) if old and new else [])
    if changes:
        raise InputError(
            f"That folder holds a finished build, and {'; '.join(changes)}. "
            "Add --overwrite to replace it, or choose another folder.",
            code="needs_overwrite",
        )


def loadable_components(finished: Manifest | None, planned: Manifest) -> set[str]:
    """The components that the folder can load now. An upgrade of the package or the SDK may leave none."""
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
    """Returns the `--buckets` that leave out the `failed` graphs, or None if the build needs one of them."""

    def is_a_failed_graph(kind: str, size: Any) -> bool:
        others = tuple(other for other in getattr(settings.buckets, kind) if other != size)
        fewer = replace(settings, buckets=replace(settings.buckets, **{kind: others}))
        return not set(failed) <= set(map(CATALOG[name].bucket_name, CATALOG[name].sizes(fewer)))

    before = asdict(settings.buckets)
    after = {kind: [size for size in before[kind] if not is_a_failed_graph(kind, size)] for kind in before}
    try:
        make_settings(config, **{**asdict(settings), "buckets": after})
    except InputError:
        return None
    return {kind: sizes for kind, sizes in after.items() if len(sizes) < len(before[kind])} or None


def with_buckets(
    fewer: dict[str, list[Any]], name: str, config: ModelConfig, settings: Settings, manifest: Manifest
) -> tuple[Settings, Manifest]:
    """The same plan, with these sizes for some of one component's kinds of bucket."""
    settings = replace(settings, buckets=choose_buckets(asdict(settings.buckets), fewer))
    backend = backends_by_component(settings, Progress(False))[name]
    recipes = manifest.components | {name: recipe(name, config, settings, backend)}
    return settings, Manifest(manifest.checkpoint, as_json(asdict(settings)), recipes)


def _on_this_sdk(previous: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """A folder's settings, moved to the Neuron back end whose SDK is installed. All else stays."""
    place = {component: for_installed_sdk(name) for component, name in previous["place"].items()}
    moved = previous | {"backend": for_installed_sdk(previous["backend"]), "place": place}
    if moved != previous:
        progress.say("The folder was compiled with the other Neuron SDK. Its settings carry over.")
    return moved


def _inherited(previous: dict[str, Any], given: dict[str, Any], progress: Progress) -> dict[str, Any]:
    def changed(*names: str) -> bool:
        return any(given.get(name, previous[name]) != previous[name] for name in names)

    kept = {**previous, "buckets": dict(previous["buckets"])}
    new_backend, new_cache = changed("backend"), changed("max_model_len", "max_num_seqs")
    new_dtype = changed("dtype") and given["dtype"] != "auto"
    if new_backend:
        progress.say("The back end changes, so tp, dtype, place and compiler flags return to their defaults.")
        for name in ("tensor_parallel_size", "dtype", "place", "compiler_flags"):
            del kept[name]
    held = [name for name in ("max_num_seqs", "speech_dtype") if name not in given]
    if held and (new_backend or new_dtype):
        values = " and ".join(f"--{name.replace('_', '-')} {previous[name]}" for name in held)
        progress.say(f"The folder keeps {values}. A new folder's defaults may differ.")
    if new_cache:
        progress.say("The cache changes, so the Thinker's and the Talker's buckets return to their defaults.")
    # Each of these rebuilds the decoders anyway, and changes what a token takes or what is left for tokens.
    new_room = new_backend or new_cache or new_dtype or changed("tensor_parallel_size")
    if new_room and "kv_cache_tokens" not in given:
        progress.say("The memory that is left changes, so kv_cache_tokens returns to its default.")
        del kept["kv_cache_tokens"]
    for component, backend in product(CATALOG.values(), BACKENDS.values()):
        # Any limits will do here: they shape only the buckets of a cache, which are not compared.
        for kind, default in component.default_buckets(backend, max_model_len=2, max_num_seqs=1).items():
            was_default = kept["buckets"].get(kind) == as_json(default)
            if new_cache if component.has_cache else (new_backend and was_default):
                kept["buckets"].pop(kind, None)
    of_a_cache = [kind for each in CATALOG.values() if each.has_cache for kind in each.optional_kinds]
    for kind in [*_left_at_default(previous), *(of_a_cache if new_cache else [])]:
        kept["buckets"].pop(kind, None)
    options = {**kept, **given}
    for name in ("place", "compiler_flags"):
        options[name] = {**kept.get(name, {}), **by_component(name, given.get(name))}
    if isinstance(given.get("buckets"), Mapping):
        options["buckets"] = {**kept["buckets"], **given["buckets"]}
    return options


def _left_at_default(previous: dict[str, Any]) -> list[str]:
    """The optional kinds of bucket that neither the user nor a failure changed, to be derived anew."""
    buckets = choose_buckets({}, previous["buckets"])
    defaults = optional_defaults(previous["backend"], previous["place"], buckets)
    return [kind for kind, sizes in defaults.items() if set(sizes) == set(getattr(buckets, kind))]
