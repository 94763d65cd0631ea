"""Builds the prompt for a conversation, as Qwen's utilities and processor would."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.checkpoint.quiet import quiet_transformers
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.features import Features
from qwen25_omni_neuron.inputs.layout import Layout
from qwen25_omni_neuron.inputs.media import Measured, MediaReader
from qwen25_omni_neuron.inputs.messages import Item, Message, parse_messages
from qwen25_omni_neuron.inputs.sizes import Sizer
from qwen25_omni_neuron.inputs.template import ChatTemplate
from qwen25_omni_neuron.inputs.types import Prompt, Span

SPEECH_SYSTEM_PROMPT = (
    "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of perceiving "
    "auditory and visual inputs, as well as generating text and speech."
)
_CURES = {
    "text": "shorten the text",
    "image": "give images a lower max_pixels",
    "audio": "shorten the audio",
    "video": "give videos a lower max_frames or max_pixels",
}


class PromptBuilder:
    """Holds nothing that a call changes, so any number of threads can share one."""

    def __init__(self, folder: Path, config: ModelConfig, *, max_model_len: int, max_patches: int) -> None:
        with quiet_transformers():
            self._template = ChatTemplate(folder, config.prompt)
            self._media = MediaReader(Features(folder, config), Sizer(config.vision, max_patches))
        self._layout = Layout(config.prompt, self._template.placeholders, self._template.audio_markers)
        self._max_model_len = max_model_len
        self.tokenizer = self._template.tokenizer

    def build(
        self,
        messages: Any,
        *,
        use_audio_in_video: bool = False,
        speaking: bool = False,
        max_new_tokens: int | None = None,
    ) -> Prompt:
        conversation = parse_messages(messages)
        warnings: list[str] = []
        if speaking:
            conversation, warnings = _for_speech(conversation)
        template_ids = self._template.encode(conversation)
        items = [part for message in conversation for part in message.parts if isinstance(part, Item)]
        media = [self._media.measure(item, use_audio_in_video) for item in items]
        self._check_room(len(template_ids) - len(media), media, max_new_tokens)

        token_ids, positions = self._layout.expand(template_ids, [each.extent for each in media])
        warnings += [warning for each in media for warning in each.warnings]
        return Prompt(token_ids, positions, tuple(self._spans(token_ids, media)), tuple(warnings))

    def _spans(self, token_ids: Tensor, media: list[Measured]) -> Iterator[Span]:
        """Each encoder input takes the next free placeholders of its kind."""
        free = {kind: torch.where(token_ids == index)[0] for kind, index in self._layout.placeholders.items()}
        for each in media:
            for modality, make in each.makers.items():
                count = each.extent.sound_tokens if modality == "audio" else each.extent.picture_tokens
                rows, free[modality] = free[modality][:count], free[modality][count:]
                yield Span(modality, make(), rows)

    def _check_room(self, text_tokens: int, media: list[Measured], max_new_tokens: int | None) -> None:
        tokens = Counter(text=text_tokens)
        for each in media:
            tokens[each.extent.modality] += each.extent.tokens
        room = self._max_model_len - tokens.total()
        reply = max_new_tokens or 1
        if reply <= room:
            return
        shares = ", ".join(f"{count:,} of {kind}" for kind, count in tokens.most_common())
        cure = f"lower max_new_tokens to {room:,}" if room > 0 else _CURES[tokens.most_common(1)[0][0]]
        raise InputError(
            f"The prompt has {tokens.total():,} tokens{f' ({shares})' if media else ''} and the reply needs "
            f"{'at least 1' if max_new_tokens is None else f'{reply:,}'}, but max_model_len is "
            f"{self._max_model_len:,}. Either {cure}, or compile with a larger max_model_len.",
            code="context_length_exceeded",
        )


def _for_speech(conversation: list[Message]) -> tuple[list[Message], list[str]]:
    """Qwen's voices were trained under one system prompt."""
    own = [message.text for message in conversation if message.role == "system"]
    if not own:
        return [Message("system", (SPEECH_SYSTEM_PROMPT,)), *conversation], []
    if conversation[0].role == "system" and own[0] == SPEECH_SYSTEM_PROMPT:
        return conversation, []
    return conversation, [
        "Speech may suffer, as the system prompt is not the one that Qwen's voices expect. "
        "Leave it out, and put your instructions in a user message."
    ]
