"""The Thinker's tensors."""

from torch import Tensor

from qwen25_omni_neuron.backends.protocol import NamedTensors
from qwen25_omni_neuron.checkpoint.config import DecoderConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.conversion import Converter
from qwen25_omni_neuron.components.decoder.weights import decoder_weights


def rank_weights(config: DecoderConfig, tensors: Tensors, shard: Shard) -> NamedTensors:
    return decoder_weights(config, Converter(tensors, "thinker."), "lm_head", shard)


def embedding_table(config: DecoderConfig, tensors: Tensors) -> Tensor:
    """Reads the embeddings. They stay on the host, in their stored dtype: a call needs only a few rows."""
    return tensors.read("thinker.model.embed_tokens.weight", config.vocab_size, config.hidden_size).clone()
