"""Rewrites a stand-in as transformers 5.27 saves it. That version cannot be installed beside 4.57."""

import json
from contextlib import contextmanager

from safetensors.torch import load_file, save_file

FREQUENCIES = "token2wav.code2wav_dit_model.rotary_embed.inv_freq"
_MODULES_IN_VERSION_5 = {
    "thinker.model.": "thinker.model.language_model.",
    "thinker.visual.": "thinker.model.visual.",
    "thinker.audio_tower.": "thinker.model.audio_tower.",
}


@contextmanager
def editing(path):
    contents = json.loads(path.read_text())
    yield contents
    path.write_text(json.dumps(contents))


def version_5_name(name):
    for old, new in _MODULES_IN_VERSION_5.items():
        if old in name:
            return name.replace(old, new)
    return name


def stored_tensors(folder):
    return {k: v.clone() for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def save_as_version_5(folder, *, thinker_alone=False, original_names=True):
    """Changes `folder` in place. `original_names` is save_pretrained's `save_original_format`."""
    _config(folder, thinker_alone)
    _tokenizer(folder)
    _processor(folder)
    tensors = {k if original_names else version_5_name(k): v for k, v in stored_tensors(folder).items()}
    del tensors[FREQUENCIES]
    if thinker_alone:
        tensors = {k.removeprefix("thinker."): v for k, v in tensors.items() if k.startswith("thinker.")}
    for file in [*folder.glob("model*"), folder / "spk_dict.pt"]:
        file.unlink()
    save_file(tensors, folder / "model.safetensors")
    return folder


def _config(folder, thinker_alone):
    config = json.loads((folder / "config.json").read_text())
    thinker = config["thinker_config"]
    for decoder in (thinker["text_config"], config["talker_config"]):
        decoder["rope_parameters"] = decoder.pop("rope_scaling") | {"rope_theta": decoder.pop("rope_theta")}
    thinker["text_config"]["tie_word_embeddings"], thinker["tie_word_embeddings"] = True, False
    thinker["vision_config"]["rope_parameters"] = {"rope_theta": 10000.0, "rope_type": "axial"}
    config["token2wav_config"]["dit_config"]["rope_parameters"] = {"rope_theta": 1e4, "rope_type": "default"}
    about = {"dtype": config.pop("torch_dtype"), "transformers_version": "5.27.1"}
    (folder / "config.json").write_text(json.dumps((thinker if thinker_alone else config) | about))


def _tokenizer(folder):
    with editing(folder / "tokenizer_config.json") as saved:
        saved.pop("added_tokens_decoder", None)
        saved["model_specific_special_tokens"] = saved["extra_special_tokens"]
        saved.update(extra_special_tokens=["<|im_start|>", "<|im_end|>"], backend="tokenizers")
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    (folder / "chat_template.jinja").write_text(template)
    for name in (
        "chat_template.json",
        "vocab.json",
        "merges.txt",
        "added_tokens.json",
        "special_tokens_map.json",
    ):
        (folder / name).unlink(missing_ok=True)


def _processor(folder):
    flat = json.loads((folder / "preprocessor_config.json").read_text())
    pictures = dict(flat)
    pictures["size"] = {
        "shortest_edge": pictures.pop("min_pixels"),
        "longest_edge": pictures.pop("max_pixels"),
    }
    nested = {"feature_extractor": flat, "image_processor": pictures, "video_processor": pictures}
    (folder / "processor_config.json").write_text(json.dumps(nested))
    (folder / "preprocessor_config.json").unlink()
