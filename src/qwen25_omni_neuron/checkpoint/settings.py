"""The choices that shape a build."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from qwen25_omni_neuron.checkpoint.buckets import Buckets, choose_buckets
from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.validation import check_choice, check_whole

BACKENDS = ("cpu",)
DTYPES = ("float32", "bfloat16")
SPEECH_COMPONENTS = ("talker", "dit")
COMPONENTS = ("thinker", "vision", "audio", *SPEECH_COMPONENTS)


@dataclass(frozen=True)
class Settings:
    backend: str
    tensor_parallel_size: int
    max_model_len: int
    max_num_seqs: int
    dtype: str
    speech_dtype: str
    components: tuple[str, ...]
    buckets: Buckets

    def ranks_of(self, component: str) -> int:
        return self.tensor_parallel_size

    def dtype_of(self, component: str) -> torch.dtype:
        return getattr(torch, self.speech_dtype if component in ("dit", "vocoder") else self.dtype)


def make_settings(
    config: ModelConfig,
    *,
    backend: str = "cpu",
    tensor_parallel_size: int = 1,
    max_model_len: int | None = None,
    max_num_seqs: int = 4,
    dtype: str = "bfloat16",
    speech_dtype: str = "float32",
    components: Sequence[str] | None = None,
    buckets: Mapping[str, Any] | None = None,
) -> Settings:
    """Checks each choice, and fills in those that follow from the model."""
    longest = config.prompt.max_position_embeddings
    max_model_len = min(8192, longest) if max_model_len is None else max_model_len
    check_choice("backend", backend, BACKENDS)
    check_whole("tensor_parallel_size", tensor_parallel_size, 1, 64)
    check_whole("max_model_len", max_model_len, 2, longest)
    check_whole("max_num_seqs", max_num_seqs, 1, 256)
    check_choice("dtype", dtype, DTYPES)
    check_choice("speech_dtype", speech_dtype, DTYPES)
    return Settings(
        backend=backend,
        tensor_parallel_size=tensor_parallel_size,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        dtype=dtype,
        speech_dtype=speech_dtype,
        components=tuple(components or (name for name in COMPONENTS if config.of(name))),
        buckets=choose_buckets(buckets or {}, config, max_model_len, max_num_seqs),
    )
