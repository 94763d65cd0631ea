"""The job behind `Omni.encode`: the encoders alone, taking turns with the requests."""

import math
from concurrent.futures import Future

import torch

from qwen25_omni_neuron.components.calls import Steps
from qwen25_omni_neuron.engine.channels import Task
from qwen25_omni_neuron.engine.prefix_cache import Slots
from qwen25_omni_neuron.engine.request import own_copy
from qwen25_omni_neuron.engine.stages.embeddings import Encoders, Encoding
from qwen25_omni_neuron.inputs.embeddings.file import Embedding
from qwen25_omni_neuron.inputs.prompt.media import Measured
from qwen25_omni_neuron.inputs.types import encoder_of


class EncodeJob:
    has_spoken = False

    def __init__(self, encoders: Encoders, item: Measured) -> None:
        """Runs in the caller's thread."""
        self.cancelled = False
        self.outcome: Future[Embedding] = Future()
        self._item = item
        encoders.model.require(*map(encoder_of, item.makers))
        self._encodings = {
            encoder_of(modality): Encoding(encoders, modality, make())
            for modality, make in item.makers.items()
        }
        self._fingerprints = {encoder: encoders.fingerprints.of(encoder) for encoder in self._encodings}
        self._tensors: dict[str, torch.Tensor] = {}

    def start(self, slots: Slots) -> list[Task]:
        return [Task("encoders", self._run(), needs_slot=False)]

    def seconds_until_silence(self) -> float:
        return math.inf

    def leave_slot(self, slots: Slots) -> None:
        """It takes none, so it evicts no conversation."""

    def end(self, error: BaseException | None) -> None:
        if error is not None:
            self.outcome.set_exception(own_copy(error))
        elif not self.cancelled:
            self.outcome.set_result(self._embedding())

    def _run(self) -> Steps[None]:
        for encoder, encoding in self._encodings.items():
            # A copy, so that the caller cannot change what the cache holds.
            self._tensors[encoder] = (yield from encoding.run()).to(torch.float32, copy=True)

    def _embedding(self) -> Embedding:
        extent = self._item.extent
        return Embedding(
            modality=extent.modality,
            tensors=self._tensors,
            fingerprints=self._fingerprints,
            grid=extent.grid,
            seconds_per_pair=extent.seconds_per_pair,
            warnings=self._item.warnings,
        )
