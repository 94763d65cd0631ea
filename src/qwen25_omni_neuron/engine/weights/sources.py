"""Finds the checkpoint that holds each part of a model, and its voices."""

import os
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

from qwen25_omni_neuron.checkpoint.adapting import adapted
from qwen25_omni_neuron.checkpoint.borrowing import voices_folder, with_dit_frequencies
from qwen25_omni_neuron.checkpoint.digests import file_digests, json_digest
from qwen25_omni_neuron.checkpoint.lora import Adapter
from qwen25_omni_neuron.checkpoint.lora_files import refuse_unread_weights
from qwen25_omni_neuron.checkpoint.source import Checkpoint, Origin, open_checkpoint, open_origin
from qwen25_omni_neuron.checkpoint.tensors import weight_files
from qwen25_omni_neuron.checkpoint.voices import VOICES_FILE, Voice, read_voices
from qwen25_omni_neuron.components.settings import SPEECH_COMPONENTS
from qwen25_omni_neuron.engine.weights.fingerprints import fingerprint
from qwen25_omni_neuron.engine.weights.watch import FileWatch
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.validation import check_choice


class Weights:
    """The checkpoint that a model runs on, with any adapter. Its files must stay as they were when opened."""

    def __init__(
        self,
        origin: Origin,
        weights: str | os.PathLike[str] | None,
        lora: str | os.PathLike[str] | None,
        progress: Progress,
    ) -> None:
        """Opens `weights`, or else `origin`, which is the checkpoint that was compiled."""
        self._loras = [] if lora is None else [Adapter(lora)]
        checkpoint = open_origin(origin) if weights is None else open_checkpoint(weights)
        self.checkpoint = adapted(checkpoint, progress.warn, self._loras)
        self._origin, self._progress = origin, progress
        self.files = FileWatch()
        self._fingerprints: dict[str, str] = {}
        self._hashing = threading.Lock()

    def check(self) -> None:
        """Refuses damaged files and an adapter that does not fit, and begins to watch the files."""
        checkpoint = self.checkpoint
        self.files.add(checkpoint)
        checkpoint.tensors()  # finds a half-downloaded shard now, and not at the first speech
        for adapter in self._loras:
            refuse_unread_weights(adapter.folder, weight_files(checkpoint.folder.resolve()))
        for adapter in checkpoint.adapters:
            for part in adapter.parts:
                adapter.check(part, self.source(part).tensors().shapes())

    def source(self, name: str) -> Checkpoint:
        """The checkpoint that holds a component's weights, or the vocoder's."""
        return self._speech_checkpoint if name in (*SPEECH_COMPONENTS, "vocoder") else self.checkpoint

    def config_of(self, name: str) -> Any:
        """A component's config, from the checkpoint that holds its weights. It loads no graph."""
        return self.source(name).config.of(name)

    @cached_property
    def voices(self) -> dict[str, Voice]:
        """The checkpoint's voices, by name."""
        with self.files.unchanged():
            source = self.source("dit")
            return read_voices(voices_folder(source, self._origin), source.config.of("dit"))

    def voice(self, name: str) -> Voice:
        """Finds a voice by its name, in any case."""
        if isinstance(name, str):
            name = next((known for known in self.voices if known.lower() == name.lower()), name)
        check_choice("voice", name, self.voices, code="unknown_voice")
        return self.voices[name]

    def fingerprint(self, encoder: str) -> str:
        """Returns what marks the embeddings of this encoder. The first call reads its weights."""
        with self._hashing:
            if encoder not in self._fingerprints:
                with self.files.unchanged():
                    self._fingerprints[encoder] = fingerprint(self.source(encoder), encoder)
            return self._fingerprints[encoder]

    def digest(self, speech: bool) -> str:
        """A digest of what the model's files hold. `speech` adds the voices and any borrowed speech parts."""
        with self.files.unchanged():
            paths = self.checkpoint.paths()
            if speech:
                source = self.source("dit")
                paths += [*source.paths(), *voices_folder(source, self._origin).glob(VOICES_FILE)]
            return json_digest(file_digests(dict.fromkeys(paths)))

    def origin_is_gone(self) -> bool:
        """Whether the checkpoint that was compiled is a folder that no longer exists."""
        path = self._origin.path
        return path is not None and not Path(path).is_dir()

    @cached_property
    def _speech_checkpoint(self) -> Checkpoint:
        """The checkpoint with the speech parts. A Thinker-only fine-tune borrows the compiled model's."""
        # transformers' `disable_talker` drops the speech tensors and leaves them in the config.
        tensors = self.checkpoint.tensors().shapes().shapes
        if self.checkpoint.config.speech and any(name.startswith("talker.") for name in tensors):
            return with_dit_frequencies(self.checkpoint, self._origin, self._progress)
        if self.origin_is_gone():
            raise InputError(
                f"{self.checkpoint.name} holds the Thinker alone, and the speech parts were at "
                f"{self._origin.path}, which is gone. Ask for text alone, or run "
                "`qwen25-omni compile` on this folder with the whole model's new place.",
                code="speech_unavailable",
            )
        source = open_origin(self._origin)
        if source.config.speech is None:
            raise InputError(
                f"{source.name} holds the Thinker alone, so it cannot speak. Ask for text alone, "
                "or compile the whole model and load that with this one as its --weights.",
                code="speech_unavailable",
            )
        self.files.add(source)
        return adapted(source, self._progress.warn, self.checkpoint.adapters)
