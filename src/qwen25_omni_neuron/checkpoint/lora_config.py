"""A PEFT `adapter_config.json`: which modules the adapter covers, at what rank and scale."""

import json
import math
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from qwen25_omni_neuron.errors import InputError

CONFIG_FILE = "adapter_config.json"
MERGE_IT = "Merge the adapter with peft's merge_and_unload, and give the saved model as --weights."

# Any other option must be off, so that one from a later peft is refused and not ignored.
NO_EFFECT_ON_MERGING = {
    # Records of the adapter's origin.
    *("auto_mapping", "base_model_name_or_path", "peft_type", "peft_version", "revision", "task_type"),
    # For training alone.
    *("inference_mode", "lora_dropout", "runtime_config"),
    # The details of an option that is checked itself.
    *("corda_config", "eva_config", "loftq_config", "lora_ga_config", "megatron_core", "qalora_group_size"),
    # These show as whole tensors in the adapter's file.
    *("bias", "modules_to_save"),
}
# PiSSA, OLoRA and the like also change the base weights, and do not save that change.
INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")

Modules = str | list[str] | None  # a regular expression for the whole name, or endings of names


@dataclass(frozen=True)
class LoraConfig:
    """peft's options and defaults. A module's name is relative to the model that peft was given."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    target_modules: Modules = None
    exclude_modules: Modules = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None

    def rank(self, module: str) -> int:
        """The rank of a module's update."""
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        """The factor that a module's update is multiplied by."""
        rank, alpha = self.rank(module), _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Whether peft would have adapted this module."""
        if _is_among(self.exclude_modules, module):
            return False
        if isinstance(self.target_modules, str):
            return self.target_modules == "all-linear" or _is_among(self.target_modules, module)
        named_in_full = module in (self.target_modules or [])
        return named_in_full or (_is_among(self.target_modules, module) and self._covers_layer_of(module))

    def _covers_layer_of(self, module: str) -> bool:
        if self.layers_to_transform in (None, []):
            return True
        return any(
            re.search(rf"\.{stack}\.{index}\.", module)
            for stack in _listed(self.layers_pattern or "[^.]*")
            for index in _listed(self.layers_to_transform)
        )


def read_lora_config(folder: Path) -> LoraConfig:
    """Reads an adapter's config, and refuses one that cannot be merged here."""
    path = folder / CONFIG_FILE
    if not path.is_file():
        raise InputError(
            f"There is no {path}. Give the folder that peft's save_pretrained wrote.", code="missing_file"
        )
    try:
        raw = json.loads(path.read_bytes())
        given = {each.name: raw[each.name] for each in fields(LoraConfig) if raw.get(each.name) is not None}
        config = LoraConfig(**given)
        _check_values(config)
    except (OSError, ValueError, TypeError, AttributeError, re.error) as error:
        raise InputError(
            f"{path} cannot be used ({error}). Save the adapter again.", code="damaged_adapter"
        ) from error
    if unsupported := _unsupported(raw):
        options = ", ".join(f"{name}={raw.get(name)!r}" for name in unsupported)
        raise InputError(
            f"{path} has {options}, and only plain LoRA and rsLoRA are supported. {MERGE_IT}",
            code="unsupported_adapter",
        )
    return config


def _unsupported(raw: dict[str, Any]) -> list[str]:
    if raw.get("peft_type") != "LORA":
        return ["peft_type"]
    known = NO_EFFECT_ON_MERGING | {each.name for each in fields(LoraConfig)}
    if raw.get("init_lora_weights") in INITS_THAT_KEEP_THE_BASE:
        known.add("init_lora_weights")
    return [name for name, value in raw.items() if value and name not in known]


def _check_values(config: LoraConfig) -> None:
    if not all(type(rank) is int and rank > 0 for rank in (config.r, *config.rank_pattern.values())):
        raise ValueError("each rank must be a positive whole number")
    if not all(map(math.isfinite, (config.lora_alpha, *config.alpha_pattern.values()))):
        raise ValueError("each alpha must be finite")
    # Trying each pattern once finds the malformed ones.
    for pattern in (*config.rank_pattern, *config.alpha_pattern):
        _first_match({pattern: None}, "", None)
    for modules in (config.target_modules, config.exclude_modules):
        _is_among(modules, "")
    config._covers_layer_of("")


def _first_match(patterns: dict[str, Any], module: str, default: Any) -> Any:
    """The value of the first pattern, a regular expression, that matches the end of the module's name."""
    return next(
        (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)),
        default,
    )


def _is_among(modules: Modules, module: str) -> bool:
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, module))
    return any(f".{module}".endswith(f".{ending}") for ending in modules or [])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
