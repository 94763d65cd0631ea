"""BigVGAN's tensors, rearranged so that every filter is a plain convolution of stride one."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from qwen25_omni_neuron.checkpoint.config import VocoderConfig
from qwen25_omni_neuron.checkpoint.tensors import Tensors
from qwen25_omni_neuron.errors import InputError

PREFIX = "token2wav.code2wav_bigvgan_model."
OUTER_KERNEL = 7
FILTER_TAPS = 12
UNITS_PER_BLOCK = 3

VocoderTensors = dict[str, Tensor]


def host_weights(config: VocoderConfig, tensors: Tensors, dtype: torch.dtype) -> VocoderTensors:
    """Reads BigVGAN's weights. Only the wide convolutions take `dtype`: the rest cost little in float32."""
    _check(config)
    width = config.upsample_initial_channel
    weights = _convolution(tensors, "conv_pre", (width, config.mel_dim, OUTER_KERNEL), torch.float32)
    # A stage adds its blocks, and whatever follows divides by their number.
    blocks, gain = len(config.resblock_kernel_sizes), 1.0
    for stage, rate in enumerate(config.upsample_rates):
        shape = (width, width // 2, config.upsample_kernel_sizes[stage])
        weights |= _upsampling(tensors, f"ups.{stage}.0", shape, rate, gain, dtype)
        width, gain = width // 2, 1 / blocks
        for block, kernel in enumerate(config.resblock_kernel_sizes):
            weights |= _block(tensors, f"resblocks.{stage * blocks + block}", width, kernel, dtype)
    weights |= _activation(tensors, "activation_post", width, gain)
    weights["conv_post.weight"] = _copy(tensors, "conv_post.weight", 1, width, OUTER_KERNEL)
    return weights


def _check(config: VocoderConfig) -> None:
    rates, kernels = config.upsample_rates, config.upsample_kernel_sizes
    dilations = config.resblock_dilation_sizes
    if (
        len(rates) != len(kernels)
        or any(kernel < rate or (kernel - rate) % 2 for rate, kernel in zip(rates, kernels, strict=True))
        or any(kernel % 2 == 0 for kernel in config.resblock_kernel_sizes)
        or [len(block) for block in dilations] != [UNITS_PER_BLOCK] * len(config.resblock_kernel_sizes)
    ):
        raise InputError(
            "bigvgan_config cannot be used: each upsampling rate needs a kernel that exceeds it by an even "
            "number, and each residual block an odd kernel and three dilations. "
            "Restore config.json from the original checkpoint.",
            code="wrong_checkpoint",
        )


def _block(tensors: Tensors, name: str, width: int, kernel: int, dtype: torch.dtype) -> VocoderTensors:
    weights: VocoderTensors = {}
    for unit in range(UNITS_PER_BLOCK):
        for half in range(2):
            weights |= _activation(tensors, f"{name}.activations.{2 * unit + half}", width)
            weights |= _convolution(tensors, f"{name}.convs{half + 1}.{unit}", (width, width, kernel), dtype)
    return weights


def _convolution(
    tensors: Tensors, name: str, shape: tuple[int, int, int], dtype: torch.dtype
) -> VocoderTensors:
    return {
        f"{name}.weight": _copy(tensors, f"{name}.weight", *shape).to(dtype),
        f"{name}.bias": _copy(tensors, f"{name}.bias", shape[0]).to(dtype),
    }


def _upsampling(
    tensors: Tensors, name: str, shape: tuple[int, int, int], rate: int, gain: float, dtype: torch.dtype
) -> VocoderTensors:
    """A transposed convolution, as one that gives `rate` consecutive rows side by side."""
    inputs, outputs, kernel = shape
    weight = functional.pad(gain * _copy(tensors, f"{name}.weight", *shape), (0, -kernel % rate))
    phases = weight.unflatten(2, (-1, rate)).flip(2).permute(3, 1, 0, 2)
    return {
        f"{name}.weight": phases.reshape(rate * outputs, inputs, -1).to(dtype),
        f"{name}.bias": _copy(tensors, f"{name}.bias", outputs).repeat(rate).to(dtype),
    }


def _activation(tensors: Tensors, name: str, width: int, gain: float = 1.0) -> VocoderTensors:
    """Snake is x + sin²(ax)/b. With `a` in the filters on both sides, z + depth·sin²(z) is left.

    Each filter is split into two phases: [odd and even samples, channels, 1, taps].
    """
    frequency = _copy(tensors, f"{name}.act.alpha", width).exp()
    divisor = _copy(tensors, f"{name}.act.beta", width).exp() + 1e-9
    phases = _low_pass().view(-1, 2).T[:, None, None].to(frequency.device)
    return {
        f"{name}.up": 2 * gain * phases.flip(-1) * frequency[:, None, None],
        f"{name}.depth": frequency / divisor,
        f"{name}.down": phases / frequency[:, None, None],
    }


def _low_pass() -> Tensor:
    """The anti-alias filter, which no checkpoint stores: a half-band sinc under a Kaiser window."""
    transition = 1.2 * math.pi
    attenuation = 2.285 * (FILTER_TAPS // 2 - 1) * transition + 7.95
    beta = 0.1102 * (attenuation - 8.7)
    window = torch.kaiser_window(FILTER_TAPS, periodic=False, beta=beta, dtype=torch.float32)
    taps = window * torch.sinc((torch.arange(FILTER_TAPS, dtype=torch.float32) - (FILTER_TAPS - 1) / 2) / 2)
    return taps / taps.sum()


def _copy(tensors: Tensors, name: str, *shape: int) -> Tensor:
    return tensors.read(PREFIX + name, *shape).to(torch.float32, copy=True)
