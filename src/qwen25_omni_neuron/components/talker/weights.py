"""The Talker's tensors."""

from qwen25_omni_neuron.backends.protocol import NamedTensors
from qwen25_omni_neuron.checkpoint.config import TalkerConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.conversion import Converter


def rank_weights(config: TalkerConfig, tensors: Tensors, shard: Shard) -> NamedTensors:
    """Yields one rank's parameters of `Talker`."""
    talker = Converter(tensors, "talker.")
    shape = (config.hidden_size, config.embedding_size)
    # The reference projects the sum of a code's embedding and a state. The projection is linear, so the
    # code's half is done here once. Its bias stays with the state's half, and so counts once.
    yield (
        "code_table",
        talker.read("model.embed_tokens.weight", config.vocab_size, config.embedding_size).float()
        @ talker.read("thinker_to_talker_proj.weight", *shape).float().T,
    )
    yield from talker.whole("state_projection", "thinker_to_talker_proj", *shape, bias=True)
    yield from talker.decoder(config, "codec_head", shard)
