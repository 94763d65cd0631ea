"""The contents of a stand-in's `config.json` and `preprocessor_config.json`."""

from collections.abc import Sequence
from typing import Any

from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from qwen25_omni_neuron.checkpoint.config import THINKER_ALONE, WHOLE_MODEL, ModelConfig, parse_config

Config = dict[str, Any]

HEAD_SIZE = 16
# The real query and KV head counts of the Thinker and the Talker, and the Talker's rotary sections.
LAYOUTS = {
    "7b": ((28, 4), (12, 4), [2, 3, 3]),
    "3b": ((16, 2), (14, 2), [4, 4, 0]),
}


_AUDIO = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 60}
_VISION = {"hidden_size": 64, "intermediate_size": 44, "depth": 3, "num_heads": 4}
_DIT = {
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "head_dim": HEAD_SIZE,
    "look_backward_layers": [0, 2],
    "look_ahead_layers": [1],
    "emb_dim": 32,
    "enc_dim": 16,
    "enc_channels": [16, 16, 16, 16, 48],
}

SAMPLE_RATE = 16_000
LONGEST_CLIP_SECONDS = 300


def tiny_config(layout: str, thinker: Config | None = None) -> Config:
    """Returns a tiny model's config, less its vocabulary. `thinker` replaces the Thinker's sizes."""
    thinker_heads, talker_heads, talker_sections = LAYOUTS[layout]
    text = thinker or _decoder(thinker_heads, thinker_heads[0] * HEAD_SIZE, 132, [2, 3, 3])
    width = text["hidden_size"]
    return {
        "architectures": ["Qwen2_5OmniModel"],
        "model_type": WHOLE_MODEL,
        "enable_audio_output": True,
        "torch_dtype": "bfloat16",
        # transformers finds a part's config by its model_type when it loads that part alone.
        "thinker_config": {
            "model_type": THINKER_ALONE,
            "text_config": text,
            "audio_config": {**_AUDIO, "output_dim": width},
            "vision_config": {**_VISION, "fullatt_block_indexes": [1], "out_hidden_size": width},
            "position_id_per_seconds": 25,
            "seconds_per_chunk": 2,
        },
        "talker_config": {
            "model_type": "qwen2_5_omni_talker",
            **_decoder(talker_heads, 48, 100, talker_sections),
            "head_dim": HEAD_SIZE,
            "embedding_size": width,
            "vocab_size": 8448,
        },
        "token2wav_config": {
            "model_type": "qwen2_5_omni_token2wav",
            "dit_config": {**_DIT},
            "bigvgan_config": {"upsample_initial_channel": 128},
        },
    }


def rotary(sections: list[int]) -> Config:
    """Returns a `rope_scaling` that splits the frequencies among time, height and width as `sections`."""
    return {"mrope_section": sections, "rope_type": "default", "type": "default"}


def _decoder(heads: tuple[int, int], width: int, mlp: int, sections: list[int]) -> Config:
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": 2,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "max_position_embeddings": 32768,
        "rope_scaling": rotary(sections),
        "rope_theta": 100.0,  # at the real 1e6, the last section barely turns over a small image
    }


def cut_depth(config: Config, layers: int) -> None:
    """Leaves at most `layers` layers in each network, and keeps at least one of each kind."""
    sizes = parse_config(config, "the stand-in")
    assert sizes.speech is not None
    thinker, dit = config["thinker_config"], sizes.speech.dit
    _cut_decoder(thinker["text_config"], min(layers, sizes.thinker.num_hidden_layers))
    _cut_decoder(config["talker_config"], min(layers, sizes.speech.talker.num_hidden_layers))
    audio_depth = min(layers, sizes.audio.encoder_layers)
    thinker["audio_config"].update(encoder_layers=audio_depth, num_hidden_layers=audio_depth)
    if layers < sizes.vision.depth:
        full = _moved(sizes.vision.fullatt_block_indexes, sizes.vision.depth, layers)
        # Windowed blocks are the common kind, so block 0 stays windowed unless it is the only block.
        full = sorted({max(layer, min(1, layers - 1)) for layer in full})
        thinker["vision_config"].update(depth=layers, fullatt_block_indexes=full)
    if layers < dit.num_hidden_layers:
        config["token2wav_config"]["dit_config"].update(
            depth=layers,
            num_hidden_layers=layers,
            look_ahead_layers=_moved(dit.look_ahead_layers, dit.num_hidden_layers, layers),
            look_backward_layers=_moved(dit.look_backward_layers, dit.num_hidden_layers, layers),
        )


def _cut_decoder(decoder: Config, layers: int) -> None:
    decoder["num_hidden_layers"] = layers
    decoder.pop("layer_types", None)  # one entry a layer; transformers derives it


def _moved(special: Sequence[int], depth: int, layers: int) -> list[int]:
    return sorted({layer * layers // depth for layer in special})


def processor_settings(sizes: ModelConfig) -> Config:
    """Returns the settings of the audio and image processors for a model of these sizes."""
    vision = sizes.vision
    token_pixels = (vision.patch_size * vision.spatial_merge_size) ** 2
    return {
        "processor_class": "Qwen2_5OmniProcessor",
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": sizes.audio.num_mel_bins,
        "sampling_rate": SAMPLE_RATE,
        "hop_length": SAMPLE_RATE // 100,
        "n_fft": SAMPLE_RATE // 40,
        "chunk_length": LONGEST_CLIP_SECONDS,
        "return_attention_mask": True,
        "image_processor_type": "Qwen2VLImageProcessor",
        "image_mean": OPENAI_CLIP_MEAN,
        "image_std": OPENAI_CLIP_STD,
        "patch_size": vision.patch_size,
        "temporal_patch_size": vision.temporal_patch_size,
        "merge_size": vision.spatial_merge_size,
        "min_pixels": 4 * token_pixels,
        "max_pixels": 16_384 * token_pixels,
    }
