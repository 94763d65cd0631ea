"""The Thinker's text decoder for NxD Inference. On text alone, its three position axes agree: it is Qwen2."""

from typing import Any

import torch
from neuronx_distributed_inference.models.qwen2.modeling_qwen2 import NeuronQwen2ForCausalLM

DECODER_PARTS = ("embed_tokens.", "layers.", "norm.", "lm_head.")


class OmniThinkerForCausalLM(NeuronQwen2ForCausalLM):
    """NxDI's Qwen2 model, with its weights taken from a Qwen2.5-Omni checkpoint."""

    @staticmethod
    def convert_hf_to_neuron_state_dict(
        state_dict: dict[str, torch.Tensor], config: Any
    ) -> dict[str, torch.Tensor]:
        """Takes a whole checkpoint or a Thinker saved alone, and drops the encoders and the speech models."""
        renamed = {
            name.removeprefix("thinker.").removeprefix("model.").removeprefix("language_model."): tensor
            for name, tensor in state_dict.items()
        }
        decoder = {name: tensor for name, tensor in renamed.items() if name.startswith(DECODER_PARTS)}
        return NeuronQwen2ForCausalLM.convert_hf_to_neuron_state_dict(decoder, config)
