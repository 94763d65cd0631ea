"""The Thinker's text decoder for NxD Inference. On text alone, its three position axes agree: it is Qwen2."""

from pathlib import Path
from typing import Any

import torch
from neuronx_distributed_inference.models.qwen2.modeling_qwen2 import NeuronQwen2ForCausalLM

from qwen25_omni_neuron.vllm_plugin.view import adapters_of

DECODER_PARTS = ("embed_tokens.", "layers.", "norm.", "lm_head.")


class OmniThinkerForCausalLM(NeuronQwen2ForCausalLM):
    """NxDI's Qwen2 model, with its weights taken from a Qwen2.5-Omni checkpoint."""

    @staticmethod
    def convert_hf_to_neuron_state_dict(
        state_dict: dict[str, torch.Tensor], config: Any
    ) -> dict[str, torch.Tensor]:
        """Keeps only the text decoder of a whole checkpoint or a Thinker, and merges any adapter into it."""
        renamed = {
            name.removeprefix("thinker.").removeprefix("model.").removeprefix("language_model."): tensor
            for name, tensor in state_dict.items()
        }
        decoder = {name: tensor for name, tensor in renamed.items() if name.startswith(DECODER_PARTS)}
        for adapter in adapters_of(Path(config._name_or_path)):  # the view, where NxDI found the weights
            decoder = {name: adapter.apply(_whole_name(name), tensor) for name, tensor in decoder.items()}
        return NeuronQwen2ForCausalLM.convert_hf_to_neuron_state_dict(decoder, config)


def _whole_name(name: str) -> str:
    return f"thinker.{name}" if name.startswith("lm_head.") else f"thinker.model.{name}"
