"""The built-in sequences of the Thinker and the Talker."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.config import TalkerConfig
from qwen25_omni_neuron.components.talker.graph import NO_CODE
from qwen25_omni_neuron.diagnostics.verify.cases import Outputs, seeded

# Prose, because trained weights are at their usual precision only on what they were trained for.
SENTENCES = (
    "The ferry leaves the harbour at seven, unless the fog is too thick. ",
    "Why does bread rise faster in a warm kitchen? ",
    "A train that covers 240 kilometres in 3 hours averages 80 kilometres an hour. ",
    "She planted beans along the fence and waited for the rain. ",
    "Describe what you see in the picture, and then what you hear.\n",
    "The moon has no air, so its sky is black even at noon. ",
    "To sort a list, split it in two, sort each half and merge them. ",
    "Nobody in the village remembered who had built the bridge.\n",
)


class Sequence(ABC):
    """What one slot of the cache is fed, whatever either side would have predicted."""

    def __init__(self, slot: int, length: int) -> None:
        self.slot, self.length = slot, length
        # Text, with a stretch in each 64 tokens laid out as a picture is, so that the three axes differ.
        index = torch.arange(length)
        cell = (index % 64 - 40).clamp(min=0)
        self.positions = index - cell + torch.stack([0 * cell, cell // 6, cell % 6])
        self._hidden: dict[torch.dtype, Tensor] = {}

    def hidden(self, module: Any) -> Tensor:
        """The reference's states. One pass in each precision serves every bucket."""
        if module.dtype not in self._hidden:
            output = module.model(
                inputs_embeds=self.embedded(module)[None],
                position_ids=self.positions[:, None],
                use_cache=False,
            )
            self._hidden[module.dtype] = output.last_hidden_state[0]
        return self._hidden[module.dtype]

    @abstractmethod
    def embedded(self, module: Any) -> Tensor:
        """The input of the reference's first layer."""

    @abstractmethod
    def expected(self, module: Any, rows: slice, last_rows: list[int]) -> Outputs: ...

    @abstractmethod
    def inputs(self, runner: Any, rows: slice) -> tuple[Tensor, ...]: ...


class Text(Sequence):
    def __init__(self, slot: int, length: int, sentences: list[list[int]]) -> None:
        super().__init__(slot, length)
        order = torch.randint(len(sentences), (length,), generator=seeded(slot)).tolist()
        self.ids = torch.tensor([token for each in order for token in sentences[each]][:length])

    def embedded(self, module: Any) -> Tensor:
        return module.model.embed_tokens(self.ids)

    def expected(self, module: Any, rows: slice, last_rows: list[int]) -> Outputs:
        hidden = self.hidden(module)
        return {"logits": module.lm_head(hidden[last_rows]), "states": hidden[rows]}

    def inputs(self, runner: Any, rows: slice) -> tuple[Tensor, ...]:
        return (runner.embed(self.ids[rows]),)


class Speech(Sequence):
    """A prompt of Thinker states alone, and then states with codes."""

    def __init__(self, slot: int, length: int, states: Tensor, config: TalkerConfig, codes: int) -> None:
        super().__init__(slot, length)
        self.states = states[(torch.arange(length) + slot) % len(states)]
        self.codes = torch.randint(codes, (length,), generator=seeded(slot), dtype=torch.int32)
        index = torch.arange(length) % 64  # it starts over, so that every chunk has rows of each kind
        self.codes[index < 16] = NO_CODE
        self.codes[index == 16] = config.tts_codec_pad_token_id
        self.codes[index == 17] = config.tts_codec_start_token_id

    def embedded(self, module: Any) -> Tensor:
        codes = module.model.embed_tokens(self.codes.clamp(min=0)) * (self.codes != NO_CODE)[:, None]
        return module.thinker_to_talker_proj(self.states.to(module.dtype) + codes)

    def expected(self, module: Any, rows: slice, last_rows: list[int]) -> Outputs:
        return {"logits": module.codec_head(self.hidden(module)[last_rows])}

    def inputs(self, runner: Any, rows: slice) -> tuple[Tensor, ...]:
        return self.codes[rows], self.states[rows].to(runner.dtype)
