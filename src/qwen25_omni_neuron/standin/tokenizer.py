"""A small byte-level tokenizer, and the config's ids that follow from a tokenizer."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import Qwen2TokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from qwen25_omni_neuron.checkpoint.source import TOKENIZER_CONFIG
from qwen25_omni_neuron.checkpoint.versions import TRANSFORMERS_5
from qwen25_omni_neuron.inputs.prompt.tokenizer import tokenizer_config
from qwen25_omni_neuron.standin.config import Config
from qwen25_omni_neuron.standin.files import write_json

# The processor finds each marker under this attribute of the tokenizer.
MEDIA_MARKERS = {
    "audio_token": "<|AUDIO|>",
    "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
    "vision_bos_token": "<|vision_bos|>",
    "vision_eos_token": "<|vision_eos|>",
    "image_token": "<|IMAGE|>",
    "video_token": "<|VIDEO|>",
}
_CONFIG_KEYS = {
    "audio_token_index": "audio_token",
    "audio_start_token_id": "audio_bos_token",
    "audio_end_token_id": "audio_eos_token",
    "vision_start_token_id": "vision_bos_token",
    "vision_end_token_id": "vision_eos_token",
    "image_token_index": "image_token",
    "video_token_index": "video_token",
}
_CHAT_MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_OTHER_MARKERS = ["<|box_end|>", "<|quad_start|>", "<|quad_end|>", "<|vision_pad|>"]
_TOOL_MARKERS = ["<tool_call>", "</tool_call>"]
_PLAIN_MARKERS = _TOOL_MARKERS + [
    f"<|{name}|>" for name in ("fim_prefix", "fim_middle", "fim_suffix", "fim_pad", "repo_name", "file_sep")
]

# Each of these words becomes one token, which keeps the system prompts short.
_COMMON_TEXT = (
    "system\nuser\nassistant\nYou are a helpful assistant Qwen virtual human developed by the Team Alibaba "
    "Group capable of perceiving auditory and visual inputs as well generating text speech"
)

# Speech uses embedding rows beyond the tokenizer. These are their distances from the Talker's text pad.
VOICE_OFFSETS = {"Chelsie": 13, "Ethan": 11}
_SPEECH_ROWS = max(VOICE_OFFSETS.values()) + 1


def small_tokenizer() -> Any:
    """Builds a tokenizer of single bytes, a few common words and Qwen's markers."""
    splitter = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend = Tokenizer(_merging([word for word, _ in splitter.pre_tokenize_str(_COMMON_TEXT)]))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = splitter
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*_CHAT_MARKERS, *MEDIA_MARKERS.values(), *_OTHER_MARKERS])
    backend.add_tokens([AddedToken(marker, normalized=False) for marker in _PLAIN_MARKERS])
    return omni_tokenizer(backend, eos_token="<|im_end|>", pad_token="<|endoftext|>")


def _merging(words: list[str]) -> Any:
    """A byte-pair model that builds each word from its left."""
    merges = dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word)))
    # Words that open with a space go first, or a merge from inside another word would split them.
    ordered = sorted(merges, key=lambda merge: not merge[0].startswith("\u0120"))
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(left + right for left, right in ordered)]
    return models.BPE({token: index for index, token in enumerate(tokens)}, ordered)


def omni_tokenizer(backend: Tokenizer, **named_tokens: str | None) -> Any:
    """Adds the media and tool markers to `backend`, and wraps it in the class of Qwen's processor."""
    backend.add_special_tokens(list(MEDIA_MARKERS.values()))
    backend.add_tokens([AddedToken(marker, normalized=False) for marker in _TOOL_MARKERS])
    return Qwen2TokenizerFast(
        tokenizer_object=backend,
        extra_special_tokens=MEDIA_MARKERS,
        **{"unk_token": None, **named_tokens},
    )


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Writes the tokenizer's files in the form that both versions of transformers read."""
    tokenizer.chat_template = None  # one copy of the template, so that none can disagree
    tokenizer.save_pretrained(folder)
    if TRANSFORMERS_5:
        write_json(
            folder / TOKENIZER_CONFIG, tokenizer_config(folder) | {"extra_special_tokens": MEDIA_MARKERS}
        )


def assign_ids(config: Config, tokenizer: Any) -> None:
    """Points the config at the tokenizer's markers, and grows the vocabulary if speech needs more rows."""
    thinker, first_free = config["thinker_config"], len(tokenizer)
    markers = {
        key: tokenizer.convert_tokens_to_ids(MEDIA_MARKERS[name]) for key, name in _CONFIG_KEYS.items()
    }
    for unread in ("bos_token_id", "user_token_id", "vision_token_id"):
        thinker.pop(unread, None)
    thinker.update(markers, eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)
    config["talker_config"].update(
        markers,
        tts_text_pad_token_id=first_free,
        tts_text_start_token_id=first_free + 1,
        tts_text_end_token_id=first_free + 2,
    )
    text = thinker["text_config"]
    text["vocab_size"] = max(text.get("vocab_size", 0), first_free + _SPEECH_ROWS)
