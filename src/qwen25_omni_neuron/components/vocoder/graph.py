"""The vocoder as a graph, for a GPU: a window of mel frames in; its samples out, as if it were all there is.

A graph of fixed shape cannot carry each layer's context from piece to piece as the host does, so its
windows overlap instead.
"""

from functools import cache, cached_property, partial

import torch
from torch import Tensor, nn

from qwen25_omni_neuron.backends.protocol import GraphSpec, NamedTensors, tensor_spec
from qwen25_omni_neuron.checkpoint.config import VocoderConfig
from qwen25_omni_neuron.checkpoint.sharding import Shard
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.components.vocoder.layers import Layer
from qwen25_omni_neuron.components.vocoder.network import build_network, normalize
from qwen25_omni_neuron.components.vocoder.weights import VocoderTensors, host_weights
from qwen25_omni_neuron.layers.collectives import Collectives

FRAMES_IN_A_CODE = 2
WINDOW_STEPS = (24, 48, 96, 144, 256)  # the new frames in a window, beside the overlap at both ends


class WindowVocoder(nn.Module):
    """BigVGAN over one window, from the same layers as the host's."""

    def __init__(self, config: VocoderConfig, dtype: torch.dtype, collectives: Collectives) -> None:
        super().__init__()
        self._config = config
        for name, blank in _as_parameters(host_weights(config, _Blanks(), dtype)):
            self.register_parameter(name, nn.Parameter(blank, requires_grad=False))

    @cached_property
    def network(self) -> Layer:
        """The layers. They are joined at first use, when the weights are on the device."""
        weights = {name.replace("/", "."): _transposed(each.data) for name, each in self.named_parameters()}
        return build_network(self._config, weights)

    def forward(self, mel: Tensor) -> tuple[Tensor]:
        return (self.network(normalize(mel), {}, True).view(len(mel), -1).clamp(-1, 1),)


def rank_weights(config: VocoderConfig, tensors: Tensors, dtype: torch.dtype, shard: Shard) -> NamedTensors:
    """Yields the parameters of `WindowVocoder`."""
    return _as_parameters(host_weights(config, tensors, dtype))


@cache
def reach_of(config: VocoderConfig) -> int:
    """How many frames on each side a frame's samples depend on."""
    with torch.device("meta"):
        network = WindowVocoder(config, torch.float32, Collectives()).network
    return network.furthest(config.samples_per_frame - 1)


def window_sizes(reach: int) -> list[int]:
    """The windows' lengths. An utterance is never padded, so each short length has a window of its own."""
    overlap = 2 * reach
    exact = range(FRAMES_IN_A_CODE, overlap + WINDOW_STEPS[0], FRAMES_IN_A_CODE)
    return [*exact, *(overlap + frames for frames in WINDOW_STEPS)]


def layer_values(config: VocoderConfig) -> int:
    """Estimates working memory: the values of the last stage's branches, at twice its rate."""
    channels = config.upsample_initial_channel >> len(config.upsample_rates)
    samples = max(window_sizes(reach_of(config))) * config.samples_per_frame
    return 2 * len(config.resblock_kernel_sizes) * samples * channels


def bucket_name(frames: int) -> str:
    """The name of the graph for a window of this many frames."""
    return f"frames_{frames}"


def vocoder_spec(config: VocoderConfig, dtype: torch.dtype) -> GraphSpec:
    """Describes the vocoder's graphs to a back end."""
    sizes = window_sizes(reach_of(config))
    buckets = {bucket_name(size): (tensor_spec(torch.float32, size, config.mel_dim),) for size in sizes}
    return GraphSpec("vocoder", 1, partial(WindowVocoder, config, dtype), buckets)


class _Blanks:
    """Weights that have shapes and no values."""

    def read(self, name: str, *shape: int) -> Tensor:
        return torch.empty(shape, device="meta")


def _as_parameters(weights: VocoderTensors) -> NamedTensors:
    return ((name.replace(".", "/"), _transposed(tensor)) for name, tensor in weights.items())


def _transposed(tensor: Tensor) -> Tensor:
    """Swaps a filter's last two axes. Its weight is stored channels last, as used, so it is never copied."""
    return tensor.mT if tensor.ndim == 3 else tensor
