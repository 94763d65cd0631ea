"""The Thinker's tensors."""

from torch import Tensor

from qwen25_omni_neuron.backends.protocol import NamedTensors
from qwen25_omni_neuron.checkpoint.config import DecoderConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.conversion import Converter


def rank_weights(config: DecoderConfig, tensors: Tensors, shard: Shard) -> NamedTensors:
    """Yields one rank's parameters of `Thinker`."""
    return Converter(tensors, "thinker.").decoder(config, "lm_head", shard)


def embedding_table(config: DecoderConfig, tensors: Tensors) -> Tensor:
    """Reads the embeddings. They stay on the host, in their stored dtype: a call needs only a few rows."""
    return tensors.read("thinker.model.embed_tokens.weight", config.vocab_size, config.hidden_size).clone()
