from types import SimpleNamespace

import torch
from transformers import DynamicCache, Qwen2Config, Qwen2ForCausalLM
from transformers.modeling_utils import no_init_weights

from neuronx_distributed_inference.models.application_base import NeuronApplicationBase
from neuronx_distributed_inference.models.config import InferenceConfig, NeuronConfig
from neuronx_distributed_inference.modules.generation.sampling import sample

# All that NxDI's Qwen2 reads of a config.
READ = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "pad_token_id",
    "vocab_size",
    "max_position_embeddings",
    "rope_theta",
    "rms_norm_eps",
    "hidden_act",
)


class Qwen2InferenceConfig(InferenceConfig):
    def get_required_attributes(self):
        return READ


class NeuronQwen2ForCausalLM(NeuronApplicationBase):
    @classmethod
    def get_config_cls(cls):
        return Qwen2InferenceConfig

    @classmethod
    def get_neuron_config_cls(cls):
        return NeuronConfig

    @staticmethod
    def convert_hf_to_neuron_state_dict(state_dict, config):
        ranks = torch.arange(config.neuron_config.tp_degree, dtype=torch.int32)
        state_dict.update(dict.fromkeys(_rank_names(config), ranks))
        return state_dict

    def _take_weights(self, weights):
        """A missing or a spare tensor is an error. Arithmetic is float32, on weights rounded to the dtype."""
        for name in _rank_names(self.config):
            del weights[name]
        shape = {name: getattr(self.config, name) for name in READ}
        with no_init_weights():
            self.decoder = Qwen2ForCausalLM(Qwen2Config(**shape, tie_word_embeddings=False)).eval()
        dtype = getattr(torch, self.neuron_config.torch_dtype)
        self.decoder.load_state_dict(
            {
                name if name.startswith("lm_head.") else f"model.{name}": tensor.to(dtype)
                for name, tensor in weights.items()
            }
        )
        self.slots = {}

    @torch.no_grad()
    def forward(
        self,
        input_ids,
        *,
        seq_ids,
        position_ids,
        sampling_params=None,
        attention_mask=None,
        block_table=None,
        slot_mapping=None,
        full_context_lens=None,
        computed_context_lens=None,
        adapter_ids=None,
    ):
        slots = seq_ids.tolist()
        assert attention_mask is None and adapter_ids is None
        assert slots == sorted(set(slots)), "rows must be sorted by seq_ids"
        assert slots[0] >= 0 and slots[-1] < self.neuron_config.batch_size, "no such cache slot"
        assert len(slots) == 1 or position_ids.min() > 0, "a prefill is one row"
        logits = torch.stack([self._step(*row) for row in zip(slots, input_ids, position_ids, strict=True)])
        sampling = self.neuron_config.on_device_sampling_config
        if sampling is None:
            return SimpleNamespace(logits=logits[:, None])
        tokens = [sample(*row, sampling.global_topk) for row in zip(logits, sampling_params, strict=True)]
        return SimpleNamespace(hidden_states=torch.stack(tokens))

    def _step(self, slot, ids, positions):
        if positions[0] == 0:
            assert len(ids) <= self.neuron_config.max_context_length, "the prompt fits no bucket"
            self.slots[slot] = DynamicCache()
        else:
            assert len(ids) == 1, "a decode step is one token"
        cache = self.slots[slot]
        start, end = cache.get_seq_length(), cache.get_seq_length() + len(ids)
        assert positions.tolist() == list(range(start, end)), "positions must continue the slot's cache"
        assert end <= self.neuron_config.seq_len, "the cache is full"
        return self.decoder(ids[None], past_key_values=cache, logits_to_keep=1).logits[0, -1]


def _rank_names(config):
    layers = [f"layers.{index}.self_attn." for index in range(config.num_hidden_layers)]
    return [f"{owner}rank_util.rank" for owner in ["", *layers]]
