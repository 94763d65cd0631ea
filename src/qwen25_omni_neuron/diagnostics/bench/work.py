"""The work that no implementation can avoid. Padding and recomputation do not count."""

from qwen25_omni_neuron.checkpoint.config import DecoderConfig, DitConfig, TalkerConfig


def dit_flops(config: DitConfig, frames: int) -> int:
    """One evaluation, both guidance halves: the layers' linears, and attention over the visible frames."""
    inner = config.num_attention_heads * config.head_dim
    weights = config.hidden_size * (4 * inner + 2 * config.ff_mult * config.hidden_size)
    blocks = [min(config.block_size, frames - start) for start in range(0, frames, config.block_size)]
    within = sum(size * size for size in blocks)
    across = config.block_size * sum(blocks[1:])
    looks = len(config.look_ahead_layers) + len(config.look_backward_layers)
    pairs = config.num_hidden_layers * within + looks * across
    return 2 * (2 * frames * config.num_hidden_layers * weights + 4 * pairs * inner)


def decode_weights(config: DecoderConfig) -> int:
    """The matrix entries that each decode step reads."""
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    layers = config.num_hidden_layers * (attention + 3 * config.intermediate_size)
    projection = config.embedding_size if isinstance(config, TalkerConfig) else 0
    return config.hidden_size * (layers + config.vocab_size + projection)
