"""The real models' sizes, where they differ from the defaults of transformers."""

import json

from qwen25_omni_neuron.checkpoint.config import WHOLE_MODEL, parse_config


def decoder(width, mlp, layers, heads, kv_heads, vocabulary, sections):
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "head_dim": 2 * sum(sections),
        "rope_scaling": {"mrope_section": sections, "rope_type": "default"},
    }


def whole_model(thinker, talker):
    width = thinker["hidden_size"]
    return {
        "model_type": WHOLE_MODEL,
        "thinker_config": {
            "text_config": thinker,
            "vision_config": {"hidden_size": 1280, "out_hidden_size": width},
            "audio_config": {"output_dim": width},
        },
        "talker_config": {**talker, "embedding_size": width},
    }


REAL_SIZES = {
    "7b": whole_model(
        decoder(3584, 18944, 28, 28, 4, 152064, [16, 24, 24]),
        decoder(896, 18944, 24, 12, 4, 8448, [16, 24, 24]),
    ),
    "3b": whole_model(
        decoder(2048, 11008, 36, 16, 2, 151936, [16, 24, 24]),
        decoder(896, 4864, 24, 14, 2, 8448, [16, 16, 0]),
    ),
}


def real_config(size):
    return parse_config(json.loads(json.dumps(REAL_SIZES[size])), size)


def write_real_config(folder, size):
    (folder / "config.json").write_text(json.dumps(REAL_SIZES[size]))
    return folder
