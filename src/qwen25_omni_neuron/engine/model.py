"""A compiled folder joined to its weights. Each component is loaded when a request first needs it."""

import os
import threading
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from qwen25_omni_neuron.backends.protocol import Backend, Chips, Graph, GraphSpec, RankWeights
from qwen25_omni_neuron.background import in_background
from qwen25_omni_neuron.checkpoint.source import Checkpoint
from qwen25_omni_neuron.compilation.folder import UNFINISHED, CompiledFolder
from qwen25_omni_neuron.compilation.recipes import (
    CATALOG,
    backends_by_component,
    changes_since,
    check_sdk,
    graph_spec,
)
from qwen25_omni_neuron.components.settings import Settings
from qwen25_omni_neuron.components.vocoder import graph as vocoder_graph
from qwen25_omni_neuron.components.vocoder.runner import Vocoder
from qwen25_omni_neuron.components.vocoder.windowed import WindowedVocoder
from qwen25_omni_neuron.engine.cache.scores import ScoreCache
from qwen25_omni_neuron.engine.grammar.compiler import GrammarCompiler
from qwen25_omni_neuron.engine.weights.sources import Weights
from qwen25_omni_neuron.errors import CompiledModelError, EngineError, InputError
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder
from qwen25_omni_neuron.progress import Advance, Progress, ignore
from qwen25_omni_neuron.tracebacks import log_failure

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
        self.weights = Weights(self.manifest.checkpoint, weights, lora, progress)
        self.checkpoint = self.weights.checkpoint
        self.config = self.checkpoint.config
        self.settings = self._stored_settings()
        if unbuilt := self._unbuilt_components():
            progress.warn(
                f"The compile into {self.folder.path} has not finished, so it lacks {', '.join(unbuilt)}. "
                f"{self._how_to_resume()}"
            )
        if chips is not None and not self.settings.uses_neuron:
            cure = " Choose a GPU with CUDA_VISIBLE_DEVICES." if self.settings.uses_gpu else ""
            backend = self.settings.backend
            progress.warn(
                f"chips has no effect, because this folder was compiled for the {backend} back end.{cure}"
            )
        check_sdk(self.settings, self._compile_command())
        self._backends = backends_by_component(self.settings, progress, chips)
        for name in self.settings.components:
            if self.config.of(name):
                self._check(name, self.checkpoint)
        self.weights.check()
        self.prompts = PromptBuilder(
            self.checkpoint.folder,
            self.config,
            max_model_len=self.settings.max_model_len,
            max_patches=max(self.settings.buckets.vision),
            hears="audio" in self.settings.components,
        )
        tokenizer = self.prompts.tokenizer
        end_tokens = self.config.prompt.eos_token_ids or (tokenizer.eos_token_id,)
        self.grammars = GrammarCompiler(tokenizer, self.config.thinker.vocab_size, end_tokens)
        self.media_cache = LRUCache[tuple[bytes, bytes], Any](
            MEDIA_CACHE_BYTES, getsizeof=lambda rows: rows.nbytes
        )
        self.score_cache = ScoreCache()
        self._loads: dict[str, Future[Any]] = {}
        self._starting, self._loading = threading.Lock(), threading.Lock()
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

    def require(self, *names: str) -> None:
        """Refuses, with the command that adds them, if the build lacks any of these components."""
        missing = [name for name in dict.fromkeys(names) if name not in self.settings.components]
        if missing:
            unbuilt = self._unbuilt_components()
            wanted = ",".join(dict.fromkeys([*self.settings.components, *missing, *unbuilt]))
            cure = f"Add what is missing with: {self._compile_command()} --components {wanted}"
            if set(missing) <= set(unbuilt):
                cure = f"Its compile has not finished. {self._how_to_resume()}"
            raise CompiledModelError(
                f"This request needs {' and '.join(missing)}, which {self.folder.path} lacks. {cure}",
                code="component_missing",
            )

    def identity(self, *, speech: bool = False) -> str:
        """Names the weights, adapter and precision that write the text, and with `speech` also speak it.

        It is the same wherever the files are, and on every back end. It loads no graph.
        """
        dtypes = [self.settings.dtype, *[self.settings.speech_dtype] * speech]
        return "-".join([self.weights.digest(speech), *dtypes])

    def problem(self) -> str | None:
        """Why the loaded graphs can no longer run, if a back end knows."""
        return next(filter(None, (backend.problem() for backend in set(self._backends.values()))), None)

    def close(self) -> None:
        """Frees the weights. A load in progress stops at its next tensor."""
        self._closed = True
        for backend in set(self._backends.values()):
            backend.close()  # at once, since ranks may be in a long warm-up
        with self._loading:
            for backend in set(self._backends.values()):
                backend.close()  # a load may have started ranks meanwhile
            self._loads.clear()
            self.media_cache.clear()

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
            return self.manifest.built_settings(self.config)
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

    def _compile_command(self) -> str:
        origin = self.manifest.checkpoint
        return self.folder.compile_command(
            replace(origin, path=self.checkpoint.name) if self.weights.origin_is_gone() else origin
        )

    def _load_once(self, name: str) -> Future[Any]:
        with self._starting:
            load = self._loads.get(name)
            if load is None or (load.done() and load.exception()):
                load = self._loads[name] = in_background(partial(self._load, name), "qwen25-omni-loader")
            return load

    def _load(self, name: str) -> Any:
        try:
            with self._loading, self.weights.files.unchanged():
                self._check_open()
                source = self.weights.source(name)
                if name == "vocoder":
                    runner = self._load_vocoder(source)
                else:
                    runner = self._load_component(name, source)
        except Exception as error:
            log_failure(f"Loading the {name}", error)
            raise
        runner.component = name
        return runner

    def _load_component(self, name: str, source: Checkpoint) -> Any:
        self.require(name)
        files = self._check(name, source)  # again, since a compile may have run since
        component, config, tensors = CATALOG[name], source.config.of(name), source.tensors()
        spec = graph_spec(name, source.config, self.settings)
        weights = partial(component.rank_weights, config, tensors)
        graph = self._load_graph(self._backends[name], spec, weights, files)
        return component.runner(graph, config, self.settings, tensors)

    def _load_vocoder(self, source: Checkpoint) -> Any:
        """Loads the vocoder: on the GPU if the DiT is there, and otherwise on the host."""
        config, tensors = source.config.of("vocoder"), source.tensors()
        dtype = self.settings.dtype_of("vocoder")
        if self.settings.vocoder_on_gpu:
            spec = vocoder_graph.vocoder_spec(config, dtype)
            weights = partial(vocoder_graph.rank_weights, config, tensors, dtype)
            graph = self._load_graph(self._backends["dit"], spec, weights, self.folder.path)
            return WindowedVocoder(graph, config)
        with self.progress.task("Loading vocoder", 1, "network") as advance:
            vocoder = Vocoder(config, tensors, dtype)
            advance()
        return vocoder

    def _load_graph(self, backend: Backend, spec: GraphSpec, weights: RankWeights, files: Path) -> Graph:
        count = len(list(spec.build().parameters()))
        with self.progress.task(f"Loading {spec.component}", count, "tensors") as advance:
            return backend.load(spec, weights, files, partial(self._check_open, advance))

    def _check_open(self, then: Advance = ignore) -> None:
        if self._closed:
            raise EngineError("This model is closed. Load it again.", code="closed")
        then()
