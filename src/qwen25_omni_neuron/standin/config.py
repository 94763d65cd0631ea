"""The contents of a stand-in's `config.json`."""

from typing import Any

from qwen25_omni_neuron.checkpoint.config import THINKER_ALONE, WHOLE_MODEL

Config = dict[str, Any]

HEAD_SIZE = 16
# The real query and KV head counts of the Thinker and the Talker, and the Talker's rotary sections.
LAYOUTS = {
    "7b": ((28, 4), (12, 4), [2, 3, 3]),
    "3b": ((16, 2), (14, 2), [4, 4, 0]),
}


def tiny_config(layout: str, thinker: Config | None = None) -> Config:
    """Every size but the text vocabulary's. `thinker` replaces the tiny Thinker, and the rest follows it."""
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
            "audio_config": _audio(width),
            "vision_config": _vision(width),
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
            "dit_config": _dit(),
            "bigvgan_config": {"upsample_initial_channel": 128},
        },
    }


def rotary(sections: list[int]) -> Config:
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


def _audio(output: int) -> Config:
    return {
        "d_model": 32,
        "encoder_layers": 2,
        "encoder_attention_heads": 4,
        "encoder_ffn_dim": 60,
        "output_dim": output,
    }


def _vision(output: int) -> Config:
    return {
        "hidden_size": 64,
        "intermediate_size": 44,
        "depth": 3,
        "num_heads": 4,
        "fullatt_block_indexes": [1],
        "out_hidden_size": output,
    }


def _dit() -> Config:
    return {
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
