"""The Talker's host side: the shared decoder runner, and the rows that open a speech."""

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.config import TalkerConfig
from qwen25_omni_neuron.components.decoder.runner import DecoderRunner
from qwen25_omni_neuron.components.talker.graph import NO_CODE


class TalkerRunner(DecoderRunner):
    """Runs the Talker. The inputs of a `Run` are codes and Thinker states."""

    name = "talker"
    config: TalkerConfig

    def opening(
        self, prompt_states: Tensor, prompt_positions: Tensor, voice: Tensor, first_state: Tensor
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """The inputs and positions to prefill: the prompt, then the voice, then the reply's first token."""
        markers = [self.config.tts_codec_pad_token_id, self.config.tts_codec_start_token_id]
        codes = torch.tensor([NO_CODE] * len(prompt_states) + markers, dtype=torch.int32)
        states = torch.cat([prompt_states, voice[None], first_state[None]])
        # These two continue from the last token, as more text would, and not from the highest position.
        positions = torch.cat([prompt_positions, prompt_positions[:, -1:] + torch.tensor([1, 2])], dim=1)
        return (codes, states), positions
