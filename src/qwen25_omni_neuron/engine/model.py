"""A compiled folder joined to its weights. Each component is loaded when a request first needs it."""

import os
import threading
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from qwen25_omni_neuron.backends.cpu.backend import CpuBackend
from qwen25_omni_neuron.checkpoint.folder import CompiledFolder
from qwen25_omni_neuron.checkpoint.manifest import differences
from qwen25_omni_neuron.checkpoint.settings import make_settings
from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.checkpoint.voices import Voice, read_voices
from qwen25_omni_neuron.components.vocoder.runner import Vocoder
from qwen25_omni_neuron.engine.catalog import CATALOG, graph_spec, recipe
from qwen25_omni_neuron.errors import CompiledModelError, InputError
from qwen25_omni_neuron.inputs.prompt import PromptBuilder
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.validation import check_choice


class Model:
    def __init__(self, compiled: str | os.PathLike[str], progress: Progress) -> None:
        self.folder = CompiledFolder(compiled)
        self.manifest = self.folder.manifest()
        origin = self.manifest.checkpoint
        self.checkpoint = open_checkpoint(Path(origin.path) if origin.path else origin.name, origin.commit)
        self.config = self.checkpoint.config
        self.settings = make_settings(self.config, **self.manifest.settings)
        for name, built in self.manifest.components.items():
            changes = differences(built, recipe(name, self.config, self.settings))
            problem = "; ".join(changes) or self.folder.damage(name, built)
            if problem:
                raise CompiledModelError(f"The {name} graphs cannot be used: {problem}. Compile again.")
        self.prompts = PromptBuilder(
            self.checkpoint.folder,
            self.config,
            max_model_len=self.settings.max_model_len,
            max_patches=max(self.settings.buckets.vision),
        )
        self._tensors = self.checkpoint.tensors()
        self._backend = CpuBackend()
        self._progress = progress
        self._loaded: dict[str, Any] = {}
        self._loading = threading.Lock()

    def runner(self, name: str) -> Any:
        """The host side of a component, or the vocoder."""
        if name not in self._loaded:
            with self._loading:
                if name not in self._loaded:
                    self._loaded[name] = self._load(name)
        return self._loaded[name]

    @cached_property
    def voices(self) -> dict[str, Voice]:
        if self.config.speech is None:
            raise InputError(
                f"{self.checkpoint.name} holds the Thinker alone, so it cannot speak. Ask for text alone.",
                code="speech_unavailable",
            )
        return read_voices(self.checkpoint.folder, self.config.speech.dit)

    def voice(self, name: str) -> Voice:
        name = next((known for known in self.voices if known.lower() == str(name).lower()), name)
        check_choice("voice", name, self.voices, code="unknown_voice")
        return self.voices[name]

    def close(self) -> None:
        self._backend.close()
        self._loaded.clear()

    def _load(self, name: str) -> Any:
        own = self.config.of(name)
        if name == "vocoder":
            with self._progress.task("Loading vocoder", 1, "network") as advance:
                vocoder = Vocoder(own, self._tensors, self.settings.dtype_of(name))
                advance()
            return vocoder
        component, spec = CATALOG[name], graph_spec(name, self.config, self.settings)
        weights = partial(component.rank_weights, own, self._tensors)
        files = self.folder.graphs(name, self.manifest.components[name])
        with self._progress.task(
            f"Loading {name}", len(list(spec.build().parameters())), "tensors"
        ) as advance:
            return component.runner(
                self._backend.load(spec, weights, files, advance), own, self.settings, self._tensors
            )
