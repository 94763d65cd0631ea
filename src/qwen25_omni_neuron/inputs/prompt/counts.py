"""What `Omni.count` returns."""

from dataclasses import dataclass

from qwen25_omni_neuron.inputs.types import Modality


@dataclass(frozen=True, kw_only=True)
class ItemCount:
    """How many tokens one image, clip or video takes."""

    place: str  # such as "messages[0].content[1]"
    modality: Modality
    tokens: int
    audio_tokens: int  # those of `tokens` that are sound


@dataclass(frozen=True, kw_only=True)
class TokenCount:
    """How many tokens a conversation takes, and whether it fits in the context."""

    prompt_tokens: int
    text_tokens: int  # with the template, and the markers around each item
    items: list[ItemCount]
    max_model_len: int
    fits: bool  # with the reply
    warnings: list[str]
