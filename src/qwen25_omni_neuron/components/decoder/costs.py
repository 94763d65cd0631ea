"""What a decode step costs on an accelerator, which is bound by its memory. It only compares buckets."""

from qwen25_omni_neuron.checkpoint.config import DecoderConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.components.decoder.buckets import DecoderBucket

# A layer's fixed cost in the projection's fit, as the bytes that a NeuronCore reads in that time.
LAYER_BYTES = 30e6


def step_cost(config: DecoderConfig, ranks: int, value_bytes: int, bucket: DecoderBucket) -> float:
    """The bytes that one rank reads: all its weights, and the bucket's whole length for every row."""
    _, kv = Shard(0, ranks).split_heads(
        config.num_attention_heads, config.num_key_value_heads, config.head_dim
    )
    cached = config.num_hidden_layers * bucket.batch * bucket.attended_rows * 2 * kv.width
    return (matrix_values(config) / ranks + cached) * value_bytes + config.num_hidden_layers * LAYER_BYTES


def matrix_values(config: DecoderConfig) -> int:
    """Counts the entries in the matrices of the layers and of the output head."""
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    layers = config.num_hidden_layers * (attention + 3 * config.intermediate_size)
    return config.hidden_size * (layers + config.vocab_size)
