"""How BigVGAN's layers are joined."""

import math

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.config import VocoderConfig
from qwen25_omni_neuron.components.vocoder import layers
from qwen25_omni_neuron.components.vocoder.kernels import Filter, FilteredSnake
from qwen25_omni_neuron.components.vocoder.native import NativeFilter, NativeSnake, native_library
from qwen25_omni_neuron.components.vocoder.weights import VocoderTensors
from qwen25_omni_neuron.components.vocoder.winograd import cheapest_points

_FLOOR_DB = -115
_REFERENCE_DB = 20


def normalize(mel: Tensor) -> Tensor:
    """From the natural log of an amplitude to decibels, with the floor at -1 and 0 dB at 1."""
    decibels = mel.float() * (20 / math.log(10)) - _REFERENCE_DB
    return (1 - 2 * decibels / _FLOOR_DB).clamp_(-1, 1)


def build_network(config: VocoderConfig, weights: VocoderTensors) -> layers.Layer:
    """Builds BigVGAN. It empties `weights` as it packs them, so the model is never in memory twice."""
    return layers.Chain(
        layers.Convolution(_filter(weights, "conv_pre")),
        *(_stage(config, weights, stage) for stage in range(len(config.upsample_rates))),
        _activation(weights, "activation_post"),
        layers.Convolution(_filter(weights, "conv_post")),
    )


def _stage(config: VocoderConfig, weights: VocoderTensors, stage: int) -> layers.Layer:
    rate, kernel = config.upsample_rates[stage], config.upsample_kernel_sizes[stage]
    blocks = enumerate(config.resblock_dilation_sizes, start=stage * len(config.resblock_dilation_sizes))
    return layers.Chain(
        layers.Upsampling(_filter(weights, f"ups.{stage}.0"), rate, crop=(kernel - rate) // 2),
        layers.Sum(*(_block(weights, f"resblocks.{block}", dilations) for block, dilations in blocks)),
    )


def _block(weights: VocoderTensors, name: str, dilations: tuple[int, ...]) -> layers.Layer:
    return layers.Chain(
        *(_residual(weights, name, unit, dilation) for unit, dilation in enumerate(dilations))
    )


def _residual(weights: VocoderTensors, name: str, unit: int, dilation: int) -> layers.Layer:
    change = layers.Chain(
        _activation(weights, f"{name}.activations.{2 * unit}"),
        layers.Convolution(_filter(weights, f"{name}.convs1.{unit}", dilation)),
        _activation(weights, f"{name}.activations.{2 * unit + 1}"),
        layers.Convolution(_filter(weights, f"{name}.convs2.{unit}")),
    )
    return layers.Sum(layers.Chain(), change)


def _activation(weights: VocoderTensors, name: str) -> layers.Layer:
    parts = [weights.pop(f"{name}.{part}") for part in ("up", "depth", "down")]
    library = parts[0].is_cpu and native_library()
    return layers.Activation(NativeSnake(library, *parts) if library else FilteredSnake(*parts))


def _filter(weights: VocoderTensors, name: str, dilation: int = 1) -> Filter | NativeFilter:
    weight, bias = weights.pop(f"{name}.weight"), weights.pop(f"{name}.bias", None)
    library, points = weight.is_cpu and native_library(), cheapest_points(*weight.shape)
    # bfloat16 is too coarse for the tiles' transforms, and oneDNN has the CPU's matrix units for it.
    if library and points and bias is not None and weight.dtype == torch.float32:
        return NativeFilter(library, weight, bias, dilation, points)
    return Filter(weight, bias, dilation)
