"""The manifest of a compiled folder. docs/compiled-folder.md describes the format."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields
from typing import Any

from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.checkpoint.source import Origin
from qwen25_omni_neuron.components.buckets import OPTIONAL_KINDS
from qwen25_omni_neuron.components.settings import Settings, make_settings
from qwen25_omni_neuron.errors import CompiledModelError

FORMAT_VERSION = 1
# The values of settings that an older release's manifest lacks. None stands for the default.
LATER_SETTINGS = {"weight_layout": True, "kv_cache_tokens": None}

# All that shapes one component's graphs, as flat JSON values. The weights' values are no part of it.
Recipe = dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    """What a folder was compiled from, with which settings, and each component's recipe."""

    checkpoint: Origin
    settings: dict[str, Any]  # with every default filled in, so that a new release's defaults change nothing
    components: dict[str, Recipe]

    def to_json(self) -> str:
        """The text of the manifest's file."""
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1)

    def built_settings(self, config: ModelConfig) -> Settings:
        """The settings to load with. An optional kind of bucket that is newer than the folder is empty."""
        buckets = dict.fromkeys(OPTIONAL_KINDS, ()) | self.settings["buckets"]
        return make_settings(config, **{**self.settings, "buckets": buckets})

    def limited_to(self, components: Collection[str]) -> "Manifest":
        """The same build with only these components."""
        recipes = {name: recipe for name, recipe in self.components.items() if name in components}
        return Manifest(self.checkpoint, {**self.settings, "components": list(recipes)}, recipes)

    @classmethod
    def from_json(cls, data: bytes, origin: str) -> "Manifest":
        """Reads a manifest of this or an earlier release. `origin` names the file in errors."""
        try:
            raw = json.loads(data)
            if raw["format_version"] > FORMAT_VERSION:
                raise CompiledModelError(
                    f"{origin} has format {raw['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade this package's checkout, or compile into a new folder.",
                    code="newer_format",
                )
            recipes = {name: dict(recipe) for name, recipe in raw["components"].items()}
            stored = LATER_SETTINGS | raw["settings"]
            settings = {field.name: stored[field.name] for field in fields(Settings)}
            settings |= {name: dict(settings[name]) for name in ("place", "buckets", "compiler_flags")}
            return cls(Origin(**raw["checkpoint"]), settings, recipes)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CompiledModelError(
                f"{origin} is damaged ({type(error).__name__}: {error}). Compile again with --overwrite.",
                code="damaged_build",
            ) from error


def as_json(value: Any) -> Any:
    """`value` as it would come back from the manifest, so that the two can be compared."""
    return json.loads(json.dumps(value))


def fingerprint(recipe: Recipe) -> str:
    """A short hash of a recipe, which names the folder of its graphs."""
    return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:16]


def differences(built: Recipe, wanted: Recipe) -> list[str]:
    """Describes each value that differs between two recipes."""
    return [
        f"{key} was {built.get(key, 'absent')} and is now {wanted.get(key, 'absent')}"
        for key in {**built, **wanted}
        if built.get(key) != wanted.get(key)
    ]
