"""Random weights that make faults visible. transformers' initialisation leaves attention almost uniform."""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen2_5OmniForConditionalGeneration

from qwen25_omni_neuron.checkpoint.config import DitConfig, whole_config
from qwen25_omni_neuron.checkpoint.source import DIT_FREQUENCIES
from qwen25_omni_neuron.checkpoint.tensors import released_name
from qwen25_omni_neuron.standin.config import Config
from qwen25_omni_neuron.standin.tokenizer import VOICE_OFFSETS

SPEECH_CODES = 8192
_LARGE = 4_000_000  # values; more than any tensor of a tiny stand-in
_CHUNK = 2**15  # small enough to stay on one thread and in its cache
_GAINS = {
    **dict.fromkeys(("q", "k", "q_proj", "k_proj", "to_q", "to_k"), 1.5),
    "lm_head": 3.0,
    "codec_head": 3.0,
    "convs2": 0.3,
    "conv_post": 0.05,  # more would clip the waveform
}


def empty_model(config: Config) -> Any:
    """transformers' model without storage: the source of every name and shape."""
    with torch.device("meta"):
        return Qwen2_5OmniForConditionalGeneration(whole_config(config))


@dataclass(frozen=True)
class RandomWeights:
    """Draws a stand-in's tensors and voices, the same for the same seed."""

    model: Any
    seed: int
    text_tokens: int  # the ids from here on are markers, the end of a turn among them

    @cached_property
    def _modules(self) -> dict[str, nn.Module]:
        return {released_name(f"{path}.")[:-1]: module for path, module in self.model.named_modules()}

    def shapes(self, dit: DitConfig) -> dict[str, torch.Size]:
        """Every tensor of a checkpoint, by its name in Qwen's files."""
        shapes = {released_name(name): empty.shape for name, empty in self.model.state_dict().items()}
        return shapes | {DIT_FREQUENCIES: torch.Size([dit.head_dim // 2])}

    def make(self, name: str, shape: torch.Size) -> Tensor:
        """Returns the tensor of this name, in the dtype that the real checkpoint stores it in."""
        if name == DIT_FREQUENCIES:
            return (10_000 ** -(torch.arange(shape[0]) / shape[0])).bfloat16().float()
        dtype = torch.float32 if name.startswith("token2wav.") else torch.bfloat16
        tensor = self._normal(name, torch.empty(shape, dtype=dtype), *self._mean_and_std(name, shape))
        # Neither decoder stops by itself or picks an id that the next stage lacks.
        if name == "thinker.lm_head.weight":
            tensor[self.text_tokens :] = 0
        elif name == "talker.codec_head.weight":
            tensor[SPEECH_CODES:] = 0
        return tensor

    def voices(self, dit: DitConfig, text_pad_id: int) -> dict[str, dict[str, Any]]:
        """Returns the contents of `spk_dict.pt`."""
        return {
            voice: {
                "bos_token": text_pad_id + offset,
                "cond": self._normal(f"{voice}.cond", torch.empty(1, dit.enc_emb_dim), 0, 1),
                "ref_mel": self._normal(f"{voice}.ref_mel", torch.empty(1, 400, dit.mel_dim), -3, 1),
            }
            for voice, offset in VOICE_OFFSETS.items()
        }

    def _mean_and_std(self, name: str, shape: torch.Size) -> tuple[float, float]:
        path, _, kind = name.rpartition(".")
        module = self._modules[path]
        if kind in ("alpha", "beta"):
            return 0, 0.3
        if kind == "bias":
            # The shift keeps mels inside the vocoder's clamp.
            return -3 if path.endswith("dit_model.proj_out") else 0, 0.1
        if len(shape) == 1:  # a norm
            return 1, 0.2
        if isinstance(module, nn.Embedding):
            return 0, 1
        fan_in: float = math.prod(shape[1:])
        if isinstance(module, nn.ConvTranspose1d):
            fan_in = shape[0] * shape[2] / module.stride[0]
        return 0, math.prod(_GAINS.get(part, 1) for part in path.split(".")) / math.sqrt(fan_in)

    def _normal(self, name: str, tensor: Tensor, mean: float, std: float) -> Tensor:
        # Seeded by name, so that a tensor does not depend on which others exist.
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed}/{name}".encode()))
        if tensor.numel() < _LARGE:
            return tensor.copy_(torch.empty(tensor.shape).normal_(mean, std, generator=generator))
        # Drawing billions of values takes minutes. Two random windows of one pool add up to a fresh chunk.
        pool = torch.empty(2 * _CHUNK).normal_(mean / 2, std / math.sqrt(2), generator=generator)
        for chunk in tensor.view(-1).split(_CHUNK):
            first, second = torch.randint(_CHUNK, (2,), generator=generator).tolist()
            chunk.copy_(pool.narrow(0, first, len(chunk)) + pool.narrow(0, second, len(chunk)))
        return tensor
