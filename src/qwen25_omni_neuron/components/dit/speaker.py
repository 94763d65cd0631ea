"""The ECAPA speaker encoder. It runs on the host, once for each voice."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen25_omni_neuron.checkpoint.config import DitConfig


def speaker_layers(config: DitConfig) -> dict[str, tuple[int, int, int]]:
    """The weight shape of each convolution."""
    channels, kernels = config.enc_channels, config.enc_kernel_sizes
    layers = {"blocks.0.conv": (channels[0], config.mel_dim, kernels[0])}
    for index in range(1, len(channels) - 1):
        width, part = channels[index], channels[index] // config.enc_res2net_scale
        layers[f"blocks.{index}.tdnn1.conv"] = (width, channels[index - 1], 1)
        for branch in range(config.enc_res2net_scale - 1):
            layers[f"blocks.{index}.res2net_block.blocks.{branch}.conv"] = (part, part, kernels[index])
        layers[f"blocks.{index}.tdnn2.conv"] = (width, width, 1)
        layers[f"blocks.{index}.se_block.conv1"] = (config.enc_se_channels, width, 1)
        layers[f"blocks.{index}.se_block.conv2"] = (width, config.enc_se_channels, 1)
    width = channels[-1]
    layers["mfa.conv"] = (width, width, kernels[-1])
    layers["asp.tdnn.conv"] = (config.enc_attention_channels, 3 * width, 1)
    layers["asp.conv"] = (width, config.enc_attention_channels, 1)
    layers["fc"] = (config.enc_dim, 2 * width, 1)
    return layers


class SpeakerEncoder:
    """Sums up a voice's reference mel as one vector of features."""

    def __init__(self, config: DitConfig, weights: Mapping[str, Tensor]) -> None:
        self.config, self.weights = config, weights

    def __call__(self, mel: Tensor) -> Tensor:
        """From [batch, frames, mels] to [batch, features]."""
        dilations = self.config.enc_dilations
        hidden = self._conv("blocks.0.conv", mel.transpose(1, 2), dilations[0]).relu()
        stages = []
        for index in range(1, len(dilations) - 1):
            hidden = hidden + self._block(f"blocks.{index}", hidden, dilations[index])
            stages.append(hidden)
        hidden = self._conv("mfa.conv", torch.cat(stages, dim=1), dilations[-1]).relu()
        return self._conv("fc", self._pool(hidden))[:, :, 0]

    def _block(self, name: str, hidden: Tensor, dilation: int) -> Tensor:
        first, *rest = (
            self._conv(f"{name}.tdnn1.conv", hidden).relu().chunk(self.config.enc_res2net_scale, dim=1)
        )
        branches: list[Tensor] = []
        for index, part in enumerate(rest):
            carried = part + branches[-1] if branches else part
            branches.append(self._conv(f"{name}.res2net_block.blocks.{index}.conv", carried, dilation).relu())
        hidden = self._conv(f"{name}.tdnn2.conv", torch.cat([first, *branches], dim=1)).relu()
        squeezed = self._conv(f"{name}.se_block.conv1", hidden.mean(2, keepdim=True)).relu()
        return hidden * self._conv(f"{name}.se_block.conv2", squeezed).sigmoid()

    def _pool(self, hidden: Tensor) -> Tensor:
        frames = hidden.shape[2]
        overall = _mean_and_deviation(hidden, torch.full_like(hidden, 1 / frames)).expand(-1, -1, frames)
        scores = self._conv("asp.tdnn.conv", torch.cat([hidden, overall], dim=1)).relu().tanh()
        return _mean_and_deviation(hidden, self._conv("asp.conv", scores).softmax(2))

    def _conv(self, name: str, x: Tensor, dilation: int = 1) -> Tensor:
        weight = self.weights[f"{name}.weight"]
        reach = dilation * (weight.shape[2] - 1)
        padded = F.pad(x, (reach // 2, reach - reach // 2), mode="reflect")
        return F.conv1d(padded, weight, self.weights[f"{name}.bias"], dilation=dilation)


def _mean_and_deviation(hidden: Tensor, shares: Tensor) -> Tensor:
    mean = (shares * hidden).sum(2, keepdim=True)
    variance = (shares * (hidden - mean) ** 2).sum(2, keepdim=True)
    return torch.cat([mean, variance.clamp(min=1e-12).sqrt()], dim=1)
