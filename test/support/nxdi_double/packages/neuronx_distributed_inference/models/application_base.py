"""Compiling and loading. As in NxDI, artifacts hold no weights: `load` finds them through `_name_or_path`."""

from pathlib import Path

import torch

from neuronx_distributed_inference.modules.checkpoint import load_state_dict

COMPILED_FILE = "model.pt"


class NeuronApplicationBase(torch.nn.Module):
    _STATE_DICT_MODEL_PREFIX = "model."

    def __init__(self, model_path, config=None):
        super().__init__()
        self.config = config or self.get_config_cls().load(model_path)
        self.neuron_config = self.config.neuron_config

    def compile(self, compiled_model_path):
        self.config.save(compiled_model_path)
        torch.save(self.config.to_json_string(), Path(compiled_model_path) / COMPILED_FILE)

    def load(self, compiled_model_path):
        compiled = Path(compiled_model_path) / COMPILED_FILE
        if not compiled.is_file():
            raise ValueError(f"The provided filename {compiled} does not exist")
        assert torch.load(compiled) == self.config.to_json_string(), "compiled for another config"
        self._take_weights(self.get_state_dict(self.config._name_or_path, self.config))

    @classmethod
    def get_state_dict(cls, model_name_or_path, config):
        stored = load_state_dict(model_name_or_path)
        renamed = {name.removeprefix(cls._STATE_DICT_MODEL_PREFIX): tensor for name, tensor in stored.items()}
        weights = cls.convert_hf_to_neuron_state_dict(renamed, config)
        if config.tie_word_embeddings:
            weights["lm_head.weight"] = weights["embed_tokens.weight"].clone()
        return weights
