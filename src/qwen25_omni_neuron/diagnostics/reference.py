"""transformers' own components, one at a time, read straight from a checkpoint's tensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import LogitsProcessor, Qwen2_5OmniThinkerConfig
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as modeling

from qwen25_omni_neuron.checkpoint.config import whole_config
from qwen25_omni_neuron.checkpoint.quiet import quiet_transformers
from qwen25_omni_neuron.checkpoint.source import DIT_FREQUENCIES, Checkpoint
from qwen25_omni_neuron.checkpoint.tensors import released_name
from qwen25_omni_neuron.checkpoint.versions import TRANSFORMERS, TRANSFORMERS_5
from qwen25_omni_neuron.checkpoint.voices import Voice
from qwen25_omni_neuron.engine.weights.sources import Weights

# The Thinker is loaded without its two encoders.
PREFIXES = {
    "vision": "thinker.visual.",
    "audio": "thinker.audio_tower.",
    "thinker": "thinker.",
    "talker": "talker.",
    "dit": "token2wav.code2wav_dit_model.",
    "vocoder": "token2wav.code2wav_bigvgan_model.",
}
_PRODUCTS = (F.linear, F.conv1d, F.conv3d, F.conv_transpose1d, F.scaled_dot_product_attention)


def why_no_reference(name: str) -> str | None:
    """Why the installed transformers cannot be the reference for a component, if it cannot."""
    if name == "dit" and (5,) <= TRANSFORMERS.release < (5, 27):
        return (
            f"transformers {TRANSFORMERS} may lay out the DiT's rotary positions wrongly, as early releases "
            "of version 5 do. Install 4.57.6, or 5.27 or later"
        )
    return None


@contextmanager
def load_reference(
    source: Checkpoint, name: str, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> Iterator[Any]:
    """Loads transformers' module for one component, and frees it on leaving the block.

    Each weight goes straight to `device` in `dtype`. Rotary tables stay in float32, as in transformers.
    """
    with quiet_transformers(), _parameters_on_meta():
        module = _build(source, name).eval().requires_grad_(False)
    tensors = source.tensors()

    def read(key: str, like: Tensor) -> Tensor:
        return tensors.read(released_name(key), *like.shape).to(device, dtype, copy=True)

    try:
        wanted = module.state_dict().items()
        module.load_state_dict({key: read(PREFIXES[name] + key, like) for key, like in wanted}, assign=True)
        if name == "dit" and TRANSFORMERS_5:  # version 5 computes them, where 4 and we read them
            module.rotary_emb.inv_freq = read(DIT_FREQUENCIES, module.rotary_emb.inv_freq)
        yield module.to(device)  # for the buffers
    finally:
        module.to("meta")  # the caller's variable outlives the block


@contextmanager
def load_whole_reference(weights: Weights, device: str, dtype: torch.dtype) -> Iterator[Any]:
    """Loads transformers' whole model but for its encoders. Its `generate` needs Token2Wav in float32."""
    with quiet_transformers(), torch.device("meta"):
        config = whole_config(weights.source("talker").raw_config())
        whole = _model(modeling.Qwen2_5OmniForConditionalGeneration, config).eval()
    whole.speaker_map = {
        name: {"bos_token": voice.token_id, "cond": voice.embedding, "ref_mel": voice.reference_mel}
        for name, voice in weights.voices.items()
    }
    with ExitStack() as loaded:
        for name, precision in (
            ("thinker", dtype),
            ("talker", dtype),
            ("dit", torch.float32),
            ("vocoder", torch.float32),
        ):
            part = loaded.enter_context(load_reference(weights.source(name), name, device, precision))
            whole.set_submodule(PREFIXES[name].removesuffix("."), part)
        yield whole


@contextmanager
def in_bfloat16(module: nn.Module) -> Iterator[None]:
    """Makes the module compute in bfloat16 inside the block. To save memory, its weights stay rounded."""
    for parameter in module.parameters():
        parameter.data = parameter.data.bfloat16()
    with _WideProducts():
        yield


def decoder_of(module: Any) -> Any:
    """The embeddings and layers of the reference Thinker or Talker, wherever this version keeps them."""
    return getattr(module.model, "language_model", module.model)


def seeded(seed: int) -> torch.Generator:
    """Returns a new generator, so that both sides of a comparison can draw the same values."""
    return torch.Generator().manual_seed(seed)


def reference_mel(dit: Any, codes: Tensor, voice: Voice) -> Tensor:
    """Solves the reference DiT's mel, from the noise that `seeded(0)` draws.

    transformers draws it on the CPU whatever the DiT's device, so a GPU gets the same noise.
    """
    inputs = [each.to(dit.device) for each in (voice.embedding, voice.reference_mel, codes)]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return dit.sample(*inputs)[0].T


def snr_db(actual: Tensor, expected: Tensor) -> float:
    """The expected waveform's power over that of the difference."""
    powers = torch.stack([expected, actual - expected]).double().square().sum(1)
    signal, noise = powers.clamp(min=1e-30).log10()  # JSON has no infinity
    return float(10 * (signal - noise))


class KnownCodes(LogitsProcessor):
    """Bars the Talker's ids that the DiT lacks, on which transformers crashes. `end_codes` stay allowed."""

    def __init__(self, num_codes: int, end_codes: Sequence[int] = ()) -> None:
        self._num_codes, self._end_codes = num_codes, list(end_codes)

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        ends = scores[:, self._end_codes]
        scores[:, self._num_codes :] = -torch.inf
        scores[:, self._end_codes] = ends
        return scores


class _WideProducts(TorchFunctionMode):
    """Sums bfloat16 products in float32 and rounds once, as hardware does, at float32 speed on any CPU."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS:
            return func(*args, **kwargs)
        return func(*map(_widened, args), **{key: _widened(each) for key, each in kwargs.items()}).bfloat16()


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Creates new parameters on `meta`, but not buffers: no file holds the rotary tables or the filters."""

    def on_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.to("meta"))

    with nn.modules.module.register_module_parameter_registration_hook(on_meta):
        yield


def _build(source: Checkpoint, name: str) -> Any:
    raw = source.raw_config()
    whole: Any = None if source.thinker_alone else whole_config(raw)
    if name == "talker":
        return _model(modeling.Qwen2_5OmniTalkerForConditionalGeneration, whole.talker_config)
    if name == "dit":
        return _model(modeling.Qwen2_5OmniToken2WavDiTModel, whole.token2wav_config.dit_config)
    if name == "vocoder":
        return _model(modeling.Qwen2_5OmniToken2WavBigVGANModel, whole.token2wav_config.bigvgan_config)
    config = Qwen2_5OmniThinkerConfig(**raw) if source.thinker_alone else whole.thinker_config
    thinker = _model(modeling.Qwen2_5OmniThinkerForConditionalGeneration, config)
    owner = thinker if hasattr(thinker, "visual") else thinker.model  # it moved during version 5
    parts = {"vision": owner.visual, "audio": owner.audio_tower, "thinker": thinker}
    del owner.visual, owner.audio_tower
    return parts[name]


def _model(kind: Any, config: Any) -> Any:
    return kind._from_config(config, dtype=torch.float32, attn_implementation="sdpa")
