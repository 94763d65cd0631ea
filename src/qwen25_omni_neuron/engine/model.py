"""A compiled folder joined to its weights. Each component is loaded when a request first needs it."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from qwen25_omni_neuron.backends.neuron.cores import Chips
from qwen25_omni_neuron.background import in_background
from qwen25_omni_neuron.checkpoint.borrowing import voices_folder, with_dit_frequencies
from qwen25_omni_neuron.checkpoint.lora import Adapter
from qwen25_omni_neuron.checkpoint.lora_files import WEIGHTS_FILE, refuse_unread_weights
from qwen25_omni_neuron.checkpoint.source import Checkpoint, open_checkpoint, open_origin
from qwen25_omni_neuron.checkpoint.tensors import Stamp, file_stamp, weight_files
from qwen25_omni_neuron.checkpoint.voices import VOICES_FILE, Voice, read_voices
from qwen25_omni_neuron.compilation.folder import UNFINISHED, CompiledFolder
from qwen25_omni_neuron.compilation.recipes import CATALOG, backends_by_component, changes_since, graph_spec
from qwen25_omni_neuron.components.settings import SPEECH_COMPONENTS, Settings, make_settings
from qwen25_omni_neuron.components.vocoder.runner import Vocoder
from qwen25_omni_neuron.engine.weights import fingerprint
from qwen25_omni_neuron.errors import CompiledModelError, EngineError, InputError
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder
from qwen25_omni_neuron.progress import Advance, Progress, ignore
from qwen25_omni_neuron.validation import check_choice

MEDIA_CACHE_BYTES = 512 << 20


class Model:
    """Checks a compiled folder against its weights, and hands out the components' runners."""

    def __init__(
        self,
        compiled: str | os.PathLike[str],
        progress: Progress,
        *,
        weights: str | os.PathLike[str] | None = None,
        lora: str | os.PathLike[str] | None = None,
        chips: Chips | None = None,
    ) -> None:
        self.progress = progress
        self.folder = CompiledFolder(compiled)
        self.manifest = self.folder.manifest()
        adapter = None if lora is None else Adapter(lora)
        checkpoint = open_origin(self.manifest.checkpoint) if weights is None else open_checkpoint(weights)
        self.checkpoint = replace(checkpoint, adapter=adapter)
        self.config = self.checkpoint.config
        self.settings = self._stored_settings()
        if unbuilt := self._unbuilt_components():
            progress.warn(
                f"The compile into {self.folder.path} has not finished, so it lacks {', '.join(unbuilt)}. "
                f"{self._how_to_resume()}"
            )
        if chips is not None and not self.settings.uses_neuron:
            progress.warn("chips has no effect, because this folder was compiled for the cpu back end.")
        self._backends = backends_by_component(self.settings, progress, chips)
        for name in self.settings.components:
            if self.config.of(name):
                self._check(name, self.checkpoint)
        self._stamps: dict[Path, Stamp | None] = {}
        self._watch(checkpoint)
        self.checkpoint.tensors()  # finds a half-downloaded shard now, and not at the first speech
        if adapter is None and (checkpoint.folder / WEIGHTS_FILE).exists():
            progress.warn(
                f"{checkpoint.name} also holds an adapter, which is not applied. "
                "Unless it is already merged into these weights, give the folder as --lora too."
            )
        if adapter is not None:
            refuse_unread_weights(adapter.folder, weight_files(checkpoint.folder))
            for part in adapter.parts:
                adapter.check(part, self.source(part).tensors().shapes())
        self.prompts = PromptBuilder(
            self.checkpoint.folder,
            self.config,
            max_model_len=self.settings.max_model_len,
            max_patches=max(self.settings.buckets.vision),
        )
        self.media_cache: LRUCache[bytes, Any] = LRUCache(
            MEDIA_CACHE_BYTES, getsizeof=lambda rows: rows.nbytes
        )  # by content
        self._loads: dict[str, Future[Any]] = {}
        self._fingerprints: dict[str, str] = {}
        self._starting, self._loading, self._hashing = threading.Lock(), threading.Lock(), threading.Lock()
        self._closed = False

    def load(self, *names: str) -> list[Future[Any]]:
        """Starts loading those of these components that have not loaded. The DiT brings the vocoder.

        It happens on another thread, so a caller who gives up leaves nothing half loaded.
        """
        self.require(*names)
        return [self._load_once(name) for name in (*names, *["vocoder"] * ("dit" in names))]

    def runner(self, name: str) -> Any:
        """Returns the runner of a component or of the vocoder, once it has loaded."""
        return self._load_once(name).result()

    def fingerprint(self, encoder: str) -> str:
        """Returns what marks the embeddings of this encoder. The first call reads its weights."""
        with self._hashing:
            if encoder not in self._fingerprints:
                with self._same_weights():
                    self._fingerprints[encoder] = fingerprint(self.source(encoder), encoder)
            return self._fingerprints[encoder]

    def require(self, *names: str) -> None:
        """Refuses, with the command that adds them, if the build lacks any of these components."""
        missing = [name for name in dict.fromkeys(names) if name not in self.settings.components]
        if missing:
            unbuilt = self._unbuilt_components()
            wanted = ",".join(dict.fromkeys([*self.settings.components, *missing, *unbuilt]))
            add = f"Add what is missing with: {self._compile_command()} --components {wanted}"
            raise CompiledModelError(
                f"This request needs {' and '.join(missing)}, which {self.folder.path} lacks. "
                + (
                    f"Its compile has not finished. {self._how_to_resume()}"
                    if set(missing) <= set(unbuilt)
                    else add
                ),
                code="component_missing",
            )

    def source(self, name: str) -> Checkpoint:
        """The checkpoint that holds a component's weights, or the vocoder's."""
        return self._speech_checkpoint if name in (*SPEECH_COMPONENTS, "vocoder") else self.checkpoint

    @cached_property
    def voices(self) -> dict[str, Voice]:
        """The checkpoint's voices, by name."""
        with self._same_weights():
            source = self.source("dit")
            return read_voices(voices_folder(source, self.manifest.checkpoint), source.config.of("dit"))

    def voice(self, name: str) -> Voice:
        """Finds a voice by its name, in any case."""
        name = next((known for known in self.voices if known.lower() == str(name).lower()), name)
        check_choice("voice", name, self.voices, code="unknown_voice")
        return self.voices[name]

    def close(self) -> None:
        """Frees the weights. A load in progress stops at its next tensor."""
        self._closed = True
        with self._loading:
            for backend in set(self._backends.values()):
                backend.close()
            self._loads.clear()
            self.media_cache.clear()

    @cached_property
    def _speech_checkpoint(self) -> Checkpoint:
        """A fine-tune of the Thinker alone speaks with the parts of the model that was compiled."""
        # transformers' `disable_talker` drops the speech tensors and leaves them in the config.
        tensors = self.checkpoint.tensors().shapes().shapes
        if self.config.speech and any(name.startswith("talker.") for name in tensors):
            return with_dit_frequencies(self.checkpoint, self.manifest.checkpoint, self.progress)
        if self._origin_is_gone():
            raise InputError(
                f"{self.checkpoint.name} holds the Thinker alone, and the speech parts were at "
                f"{self.manifest.checkpoint.path}, which is gone. Ask for text alone, or run "
                "`qwen25-omni compile` on this folder with the whole model's new place.",
                code="speech_unavailable",
            )
        source = open_origin(self.manifest.checkpoint)
        if source.config.speech is None:
            raise InputError(
                f"{source.name} holds the Thinker alone, so it cannot speak. Ask for text alone, "
                "or compile the whole model and load that with this one as its --weights.",
                code="speech_unavailable",
            )
        self._watch(source)
        return replace(source, adapter=self.checkpoint.adapter)

    def _unbuilt_components(self) -> list[str]:
        """What a compile that has not finished was asked for, and the loaded build lacks."""
        unfinished = self.folder.read(UNFINISHED)
        planned = unfinished.components if unfinished else {}
        return [name for name in planned if name not in self.settings.components]

    def _how_to_resume(self) -> str:
        command = self._compile_command()
        return f"If it failed, do what its error said. If it was stopped, resume it with: {command}"

    def _stored_settings(self) -> Settings:
        try:
            return make_settings(self.config, **self.manifest.settings)
        except (InputError, TypeError) as error:
            raise CompiledModelError(
                f"The settings in {self.folder.path} do not suit {self.checkpoint.name}: {error} "
                "Compile again.",
                code="stale_build",
            ) from error

    def _check(self, name: str, source: Checkpoint) -> Path:
        """The folder of a component's graphs, if they are whole and were built for what is here now."""
        built = self.manifest.components.get(name, {})
        changes = changes_since(built, name, source.config, self.settings, self._backends[name])
        if any(change.startswith("model.") for change in changes):
            raise CompiledModelError(
                f"The {name} of {source.name} is not of the shape that was compiled: {'; '.join(changes)}. "
                "Use weights of that shape, or compile these.",
                code="stale_build",
            )
        if problem := "; ".join(changes) or self.folder.damage(name, built):
            if self.folder.manifest() != self.manifest:
                raise EngineError(
                    f"{self.folder.path} has been compiled again since it was loaded. Load it again.",
                    code="build_replaced",
                )
            overwrite = " --overwrite" if any(change.startswith("sdk.") for change in changes) else ""
            raise CompiledModelError(
                f"The {name} graphs cannot be used: {problem}. "
                f"Rebuild them with: {self._compile_command()}{overwrite}",
                code="stale_build" if changes else "damaged_build",
            )
        return self.folder.graphs(name, built)

    def _origin_is_gone(self) -> bool:
        path = self.manifest.checkpoint.path
        return path is not None and not Path(path).is_dir()

    def _compile_command(self) -> str:
        origin = self.manifest.checkpoint
        return self.folder.compile_command(
            replace(origin, path=self.checkpoint.name) if self._origin_is_gone() else origin
        )

    def _load_once(self, name: str) -> Future[Any]:
        with self._starting:
            load = self._loads.get(name)
            if load is None or (load.done() and load.exception()):
                load = self._loads[name] = in_background(partial(self._load, name), "qwen25-omni-loader")
            return load

    def _load(self, name: str) -> Any:
        with self._loading, self._same_weights():
            self._check_open()
            source = self.source(name)
            config, tensors = source.config.of(name), source.tensors()
            if name == "vocoder":
                with self.progress.task("Loading vocoder", 1, "network") as advance:
                    vocoder = Vocoder(config, tensors, self.settings.dtype_of(name))
                    advance()
                return vocoder
            self.require(name)
            files = self._check(name, source)  # again, since a compile may have run since
            spec, component = graph_spec(name, source.config, self.settings), CATALOG[name]
            with self.progress.task(
                f"Loading {name}", len(list(spec.build().parameters())), "tensors"
            ) as advance:
                weights = partial(component.rank_weights, config, tensors)
                graph = self._backends[name].load(spec, weights, files, partial(self._check_open, advance))
                return component.runner(graph, config, self.settings, tensors)

    def _check_open(self, then: Advance = ignore) -> None:
        if self._closed:
            raise EngineError("This model is closed. Load it again.", code="closed")
        then()

    def _watch(self, checkpoint: Checkpoint) -> None:
        for file in [*weight_files(checkpoint.folder), *checkpoint.folder.glob(VOICES_FILE)]:
            self._stamps.setdefault(file, file_stamp(file))

    @contextmanager
    def _same_weights(self) -> Iterator[None]:
        """Surrounds a late read. What it returned or raised counts for nothing if the files have changed."""
        try:
            yield
        finally:
            for file, stamp in list(self._stamps.items()):
                if file_stamp(file) != stamp:
                    raise EngineError(
                        f"{file} has been replaced or removed since the model was loaded. Load it again.",
                        code="weights_replaced",
                    )
