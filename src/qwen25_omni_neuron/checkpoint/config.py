"""The model's sizes and ids, as small frozen records.

transformers reads `config.json` and supplies its defaults. These records keep only what we use, so
they can be pickled to a rank, written to the manifest and compared.
"""

import copy
import math
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from qwen25_omni_neuron.checkpoint.versions import TRANSFORMERS_5
from qwen25_omni_neuron.errors import InputError

WHOLE_MODEL = "qwen2_5_omni"
THINKER_ALONE = "qwen2_5_omni_thinker"
FIXED_ROPE_THETA = 10_000  # of the vision encoder and the DiT


@dataclass(frozen=True)
class DecoderConfig:
    """The sizes of a Qwen2 decoder, such as the Thinker."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    rms_norm_eps: float
    rope_theta: float
    mrope_section: tuple[int, ...]


@dataclass(frozen=True)
class TalkerConfig(DecoderConfig):
    """The Talker's sizes, and the ids of its special tokens and codes."""

    embedding_size: int  # the Thinker's width
    tts_text_end_token_id: int
    tts_text_pad_token_id: int
    tts_codec_start_token_id: int
    tts_codec_end_token_id: int
    tts_codec_pad_token_id: int
    tts_codec_mask_token_id: int


@dataclass(frozen=True)
class VisionConfig:
    """The vision encoder's sizes."""

    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    out_hidden_size: int
    in_channels: int
    patch_size: int
    temporal_patch_size: int
    spatial_merge_size: int
    window_size: int  # in pixels
    fullatt_block_indexes: tuple[int, ...]

    @property
    def head_dim(self) -> int:
        """The width of one attention head."""
        return self.hidden_size // self.num_heads

    @property
    def patch_values(self) -> int:
        """The numbers in one flattened patch."""
        return self.in_channels * self.temporal_patch_size * self.patch_size**2

    @property
    def window_side(self) -> int:
        """Patches along one side of an attention window."""
        return self.window_size // self.patch_size

    def padded_patches(self, rows: int, columns: int) -> int:
        """Patches in one frame pair, once its ragged windows are padded to full ones."""
        side = self.window_side
        return -(-rows // side) * -(-columns // side) * side**2


@dataclass(frozen=True)
class AudioConfig:
    """The audio encoder's sizes."""

    encoder_layers: int
    d_model: int
    encoder_ffn_dim: int
    encoder_attention_heads: int
    output_dim: int
    num_mel_bins: int
    n_window: int  # rows of one chunk after the stride-2 convolution

    @property
    def head_dim(self) -> int:
        """The width of one attention head."""
        return self.d_model // self.encoder_attention_heads

    @property
    def chunk_frames(self) -> int:
        """The mel frames in one chunk."""
        return 2 * self.n_window


@dataclass(frozen=True)
class DitConfig:
    """The DiT's sizes. Those that begin with `enc_` are of its speaker encoder."""

    num_hidden_layers: int
    hidden_size: int
    ff_mult: int
    num_attention_heads: int
    head_dim: int
    block_size: int
    look_ahead_layers: tuple[int, ...]
    look_backward_layers: tuple[int, ...]
    mel_dim: int
    emb_dim: int
    num_embeds: int
    repeats: int  # mel frames for each code
    enc_dim: int
    enc_emb_dim: int
    enc_channels: tuple[int, ...]
    enc_kernel_sizes: tuple[int, ...]
    enc_dilations: tuple[int, ...]
    enc_attention_channels: int
    enc_res2net_scale: int
    enc_se_channels: int

    @property
    def num_codes(self) -> int:
        """How many speech codes the DiT knows."""
        return self.num_embeds + 1


@dataclass(frozen=True)
class VocoderConfig:
    """BigVGAN's sizes."""

    mel_dim: int
    upsample_initial_channel: int
    upsample_rates: tuple[int, ...]
    upsample_kernel_sizes: tuple[int, ...]
    resblock_kernel_sizes: tuple[int, ...]
    resblock_dilation_sizes: tuple[tuple[int, ...], ...]

    @property
    def samples_per_frame(self) -> int:
        """How many samples the vocoder makes of one mel frame."""
        return math.prod(self.upsample_rates)


@dataclass(frozen=True)
class PromptConfig:
    """The token ids and position settings that lay out a prompt and end a reply."""

    audio_token_index: int
    image_token_index: int
    video_token_index: int
    position_id_per_seconds: int
    seconds_per_chunk: float
    max_position_embeddings: int
    eos_token_ids: tuple[int, ...]  # empty where the config names none


@dataclass(frozen=True)
class SpeechConfig:
    """The parts that only speech needs."""

    talker: TalkerConfig
    dit: DitConfig
    vocoder: VocoderConfig


@dataclass(frozen=True)
class ModelConfig:
    """The whole model's config, with a record for each part."""

    thinker: DecoderConfig
    vision: VisionConfig
    audio: AudioConfig
    prompt: PromptConfig
    speech: SpeechConfig | None  # None for a Thinker saved alone

    def of(self, component: str) -> Any:
        """The record of one component, or None where the checkpoint lacks it."""
        return getattr(self, component, None) or getattr(self.speech, component, None)


def parse_config(raw: Any, origin: str) -> ModelConfig:
    """Reads the contents of a `config.json`. `origin` names the checkpoint in errors."""
    model_type = raw.get("model_type") if isinstance(raw, dict) else None
    if model_type not in (WHOLE_MODEL, THINKER_ALONE):
        raise InputError(
            f"{origin} is not a Qwen2.5-Omni checkpoint: its model_type is {model_type!r}, "
            f"not {WHOLE_MODEL!r} or {THINKER_ALONE!r}. Use one such as Qwen/Qwen2.5-Omni-7B.",
            code="wrong_checkpoint",
        )
    if raw.get("quantization_config"):
        raise InputError(
            f"{origin} is quantized (AWQ, GPTQ or the like). Use the unquantized checkpoint.",
            code="wrong_checkpoint",
        )
    from huggingface_hub.errors import StrictDataclassError  # transformers 5 checks types with it

    try:
        return _parse(in_version_4_form(raw), model_type)
    except (
        TypeError,
        ValueError,
        KeyError,
        AttributeError,
        ZeroDivisionError,
        StrictDataclassError,
    ) as error:
        reason = " ".join(str(error).split())
        raise InputError(
            f"The config.json of {origin} cannot be used: {reason}. Restore it from the original checkpoint.",
            code="wrong_checkpoint",
        ) from error


def in_version_4_form(raw: dict[str, Any]) -> dict[str, Any]:
    """A copy of a config's contents that transformers 4 reads rightly, whether 4 or 5 saved them.

    Raises ValueError for rotary positions that the graphs do not compute.
    """
    config = copy.deepcopy(raw)
    thinker = config if config["model_type"] == THINKER_ALONE else _section(config, "thinker_config")
    text = _section(thinker, "text_config")
    # transformers 5 writes True here and ignores it. Version 4 would tie the head to the embeddings.
    text.pop("tie_word_embeddings", None)
    for name, decoder in [("Thinker", text), ("Talker", _section(config, "talker_config"))]:
        rope = _take_rope_parameters(decoder, name, "default")
        if "rope_theta" in rope:
            decoder["rope_theta"] = rope.pop("rope_theta")
        if "mrope_section" in rope:
            decoder["rope_scaling"] = {"rope_type": "default", **rope}
    for name, part, kind in [
        ("vision encoder", _section(thinker, "vision_config"), "axial"),
        ("DiT", _section(_section(config, "token2wav_config"), "dit_config"), "default"),
    ]:
        theta = _take_rope_parameters(part, name, kind).get("rope_theta", FIXED_ROPE_THETA)
        if theta != FIXED_ROPE_THETA:
            raise ValueError(f"the {name} has rope_theta {theta}, and only {FIXED_ROPE_THETA} is supported")
    return config


def _section(config: dict[str, Any], name: str) -> dict[str, Any]:
    return config.get(name) or {}


def _take_rope_parameters(part: dict[str, Any], name: str, supported: str) -> dict[str, Any]:
    """Removes and returns transformers 5's `rope_parameters`. Refuses scaling there or in `rope_scaling`."""
    for rope in (_section(part, "rope_parameters"), _section(part, "rope_scaling")):
        for kind in (rope.get("rope_type"), rope.get("type")):
            if kind not in (None, "default", supported):
                raise ValueError(f"the {name} has {kind!r} rotary scaling, which is not supported")
    return part.pop("rope_parameters", None) or {}


def whole_config(raw: dict[str, Any]) -> Any:
    """transformers' own config of a whole model, from contents in version 4's form."""
    from transformers import Qwen2_5OmniConfig

    whole = Qwen2_5OmniConfig(**copy.deepcopy(raw))
    vars(whole.talker_config).setdefault("pad_token_id", None)  # 5.0's Talker reads it, and it has no default
    return whole


def _parse(raw: dict[str, Any], model_type: str) -> ModelConfig:
    # Imported here because ranks unpickle these records and need no transformers.
    from transformers import Qwen2_5OmniThinkerConfig

    from qwen25_omni_neuron.checkpoint.quiet import quiet_transformers

    speech = None
    with quiet_transformers():
        if model_type == THINKER_ALONE:
            thinker = Qwen2_5OmniThinkerConfig(**raw)
        else:
            whole = whole_config(raw)
            thinker = whole.thinker_config
            if whole.enable_audio_output:
                speech = _speech(whole)
    text, vision = thinker.text_config, thinker.vision_config
    eos = getattr(thinker, "eos_token_id", None)
    return ModelConfig(
        thinker=_decoder(DecoderConfig, text),
        vision=_record(
            VisionConfig, vision, fullatt_block_indexes=_within(vision.fullatt_block_indexes, vision.depth)
        ),
        audio=_record(AudioConfig, thinker.audio_config),
        prompt=_record(
            PromptConfig,
            thinker,
            max_position_embeddings=text.max_position_embeddings,
            eos_token_ids=[eos] if isinstance(eos, int) else eos or [],
        ),
        speech=speech,
    )


def _speech(whole: Any) -> SpeechConfig:
    dit = whole.token2wav_config.dit_config
    return SpeechConfig(
        talker=_decoder(TalkerConfig, whole.talker_config),
        dit=_record(
            DitConfig,
            dit,
            look_ahead_layers=_within(dit.look_ahead_layers, dit.num_hidden_layers),
            look_backward_layers=_within(dit.look_backward_layers, dit.num_hidden_layers),
        ),
        vocoder=_record(VocoderConfig, whole.token2wav_config.bigvgan_config),
    )


Record = TypeVar("Record")


def _decoder(kind: type[Record], source: Any) -> Record:
    rope = source.rope_scaling
    if source.use_sliding_window:
        raise ValueError("use_sliding_window is on, and sliding windows are not supported")
    if source.hidden_act != "silu":
        raise ValueError(f"hidden_act is {source.hidden_act!r}, and only 'silu' is supported")
    head_dim = getattr(source, "head_dim", None) or source.hidden_size // source.num_attention_heads
    if 2 * sum(rope["mrope_section"]) != head_dim:
        raise ValueError(f"mrope_section {rope['mrope_section']} must sum to half the head size, {head_dim}")
    theta = rope_theta(source)
    return _record(kind, source, head_dim=head_dim, mrope_section=rope["mrope_section"], rope_theta=theta)


def rope_theta(config: Any) -> float:
    """The rotary base in one of transformers' configs. Version 5 keeps it in `rope_parameters`."""
    return config.rope_parameters["rope_theta"] if TRANSFORMERS_5 else config.rope_theta


def _record(kind: Any, source: Any, **derived: Any) -> Any:
    names = [field.name for field in fields(kind)]
    return kind(
        **{name: _frozen(derived[name] if name in derived else getattr(source, name)) for name in names}
    )


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _within(layers: list[int], depth: int) -> list[int]:
    return sorted({layer for layer in layers if layer < depth})
