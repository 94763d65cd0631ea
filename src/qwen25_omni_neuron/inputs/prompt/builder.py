"""Builds the prompt for a conversation, as Qwen's utilities and processor would."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qwen25_omni_neuron.checkpoint.config import ModelConfig
from qwen25_omni_neuron.checkpoint.quiet import quiet_transformers
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.access import Access
from qwen25_omni_neuron.inputs.image.sizes import Sizer
from qwen25_omni_neuron.inputs.messages.parsing import (
    MediaItem,
    Message,
    items_of,
    parse_messages,
    parse_part,
)
from qwen25_omni_neuron.inputs.messages.types import ContentPart, Messages
from qwen25_omni_neuron.inputs.prompt.counts import ItemCount, TokenCount
from qwen25_omni_neuron.inputs.prompt.features import Features
from qwen25_omni_neuron.inputs.prompt.layout import Layout
from qwen25_omni_neuron.inputs.prompt.live import Still, read_still
from qwen25_omni_neuron.inputs.prompt.media import Measured, MediaReader, Prepared, measure_embedding
from qwen25_omni_neuron.inputs.prompt.speech import own_parts
from qwen25_omni_neuron.inputs.prompt.template import ChatTemplate
from qwen25_omni_neuron.inputs.prompt.tools import Tools, in_call_order, pairing_warnings
from qwen25_omni_neuron.inputs.refusals import malformed
from qwen25_omni_neuron.inputs.types import Modality, Prompt, Span
from qwen25_omni_neuron.validation import brief

REPLY_TOKENS = 1024  # the room kept for the reply when media are shrunk, unless max_new_tokens is given
_CURES = {
    "text": "shorten the text",
    "image": "give images a lower max_pixels",
    "audio": "shorten the audio",
    "video": "give videos a lower max_frames or max_pixels",
    "tracks": "shorten videos with video_start and video_end or leave out their sound, which takes the most",
}


@dataclass(frozen=True)
class PromptRecipe:
    """All that another process needs to make the same builder. It is small, and pickles."""

    folder: Path
    config: ModelConfig
    max_model_len: int
    max_patches: int
    hears: bool  # whether the build has the audio encoder

    def builder(self) -> "PromptBuilder":
        """Makes the builder."""
        return PromptBuilder(
            self.folder,
            self.config,
            max_model_len=self.max_model_len,
            max_patches=self.max_patches,
            hears=self.hears,
        )


@dataclass(frozen=True)
class _Draft:
    """A conversation whose every size is known, and whose features are not yet made."""

    template_ids: list[int]  # with one placeholder for each item
    items: list[MediaItem]
    media: list[Measured]
    warnings: list[str]

    def tokens(self) -> Counter[str]:
        tokens = Counter(text=len(self.template_ids) - len(self.media))
        for each in self.media:
            tokens[each.extent.modality] += each.extent.tokens
        return tokens


class PromptBuilder:
    """Turns messages into prompts. It has no mutable state, so any number of threads can share it."""

    def __init__(
        self, folder: Path, config: ModelConfig, *, max_model_len: int, max_patches: int, hears: bool
    ) -> None:
        self.recipe = PromptRecipe(folder, config, max_model_len, max_patches, hears)
        with quiet_transformers():
            self._template = ChatTemplate(folder, config.prompt)
            features = Features(folder, config)
        self._media = MediaReader(features, Sizer(config.vision, max_patches, features.frame_area), hears)
        self._layout = Layout(config.prompt, self._template.placeholders, self._template.audio_markers)
        self._max_model_len = max_model_len
        self.tokenizer = self._template.tokenizer

    def build(
        self,
        messages: Messages,
        *,
        use_audio_in_video: bool | None = None,
        speaking: bool = False,
        max_new_tokens: int | None = None,
        tools: Tools | None = None,
        continuing: bool = False,
        access: Access | None = None,
    ) -> Prompt:
        """Returns the prompt, or refuses it if it leaves no room for the reply."""
        conversation = parse_messages(messages, access)
        draft = self._draft(conversation, use_audio_in_video, speaking, max_new_tokens, tools, continuing)
        if overflow := self._overflow(draft, max_new_tokens):
            raise overflow
        token_ids, positions = self._layout.expand(draft.template_ids, [each.extent for each in draft.media])
        spans = tuple(self._spans(token_ids, draft.media))
        late_warnings = [text for each in draft.media for text in each.late_warnings]
        # For speech, the first system message and the tools are in a turn of their own.
        instructs = speaking and bool(
            tools or (conversation[0].role == "system" and own_parts(conversation[0]))
        )
        system_rows = self._template.system_length(token_ids.tolist(), turns=1 + instructs)
        return Prompt(token_ids, positions, spans, (*draft.warnings, *late_warnings), system_rows)

    def build_plain(self, given: str | list[int], max_new_tokens: int | None) -> Prompt:
        """Returns the prompt for a text or token ids, with no template. A marker in the text is its token."""
        ids = self._template.encode_plain(given, self._max_model_len) if isinstance(given, str) else given
        if not ids:
            raise malformed("The prompt is empty. Give it at least one token.")
        if overflow := self._overflow(_Draft(ids, [], [], []), max_new_tokens):
            raise overflow
        vocabulary = self.recipe.config.thinker.vocab_size
        for token in ids:
            if type(token) is not int or not 0 <= token < vocabulary:
                raise malformed(
                    f"The prompt has {brief(token)}, but token ids go from 0 to {vocabulary - 1}."
                )
        return Prompt(torch.tensor(ids), torch.arange(len(ids)).repeat(3, 1), (), ())

    def count(
        self,
        messages: Messages,
        *,
        use_audio_in_video: bool | None = None,
        speaking: bool = False,
        max_new_tokens: int | None = None,
        tools: Tools | None = None,
        continuing: bool = False,
        access: Access | None = None,
    ) -> TokenCount:
        """Counts the tokens that `build` would make, even if they do not fit."""
        conversation = parse_messages(messages, access)
        draft = self._draft(
            conversation, use_audio_in_video, speaking, max_new_tokens, tools, continuing, count_all=True
        )
        items = [_count(item, each) for item, each in zip(draft.items, draft.media, strict=True)]
        total, overflow = draft.tokens().total(), self._overflow(draft, max_new_tokens)
        if not self.recipe.hears and any(each.extent.sound_tokens for each in _unencoded(draft)):
            draft.warnings.append("This build has no audio component, so it would refuse the request.")
        return TokenCount(
            prompt_tokens=total,
            text_tokens=total - sum(item.tokens for item in items),
            items=items,
            max_model_len=self._max_model_len,
            fits=overflow is None,
            warnings=draft.warnings + ([str(overflow)] if overflow else []),
        )

    def tokenize(self, text: str) -> list[int]:
        """Returns the token ids of text alone. A marker in it stays text."""
        return self._template.tokenize(text)

    def measure(
        self, part: ContentPart, *, use_audio_in_video: bool | None = None, access: Access | None = None
    ) -> Measured:
        """Measures one media item, as it would be in a conversation of its own."""
        item = parse_part(part, "item", access)
        if not isinstance(item, MediaItem) or item.embedded:
            raise malformed("Only media can be encoded. Give an item like {'type': 'image', 'image': PATH}.")
        draft = self._draft([Message("user", (item,))], use_audio_in_video, False, None)
        if overflow := self._overflow(draft, None):
            raise overflow
        return draft.media[0]

    def prepare(self, part: ContentPart, access: Access) -> Prepared:
        """Reads one media item and keeps its encoder inputs, so that later prompts need not decode it."""
        measured = self.measure(part, access=access)
        made = {kind: make() for kind, make in measured.makers.items()}
        makers: Any = {kind: partial(made.__getitem__, kind) for kind in made}
        return Prepared(Measured(measured.extent, makers, (*measured.warnings, *measured.late_warnings)))

    def read_still(self, part: ContentPart, frame_pixels: int, access: Access) -> Still:
        """Reads an image that may turn out to be a frame of a live video, of at most `frame_pixels`."""
        item = parse_part(part, "item", access)
        assert isinstance(item, MediaItem)
        return read_still(item, frame_pixels, self._media.features, self._media.sizer)

    def _draft(
        self,
        conversation: list[Message],
        use_sound: bool | None,
        speaking: bool,
        max_new_tokens: int | None,
        tools: Tools | None = None,
        continuing: bool = False,
        count_all: bool = False,
    ) -> _Draft:
        warnings = pairing_warnings(conversation)
        conversation, limit = in_call_order(conversation), math.inf if count_all else self._max_model_len
        template_ids = self._template.encode(conversation, limit, tools, speaking, continuing)
        items = items_of(conversation)
        room = self._max_model_len - (len(template_ids) - len(items))
        measured: dict[MediaItem, Measured] = {}
        for item in (item for item in items if item.embedded):
            given = measure_embedding(item, self.recipe.config.thinker.hidden_size, use_sound)
            room -= given.extent.tokens
            # Past the context only the sizes matter, so the tensors do not pile up.
            measured[item] = given if room > 0 else replace(given, makers={})
        reply = max_new_tokens or min(REPLY_TOKENS, self._max_model_len // 4)
        spare = 0 if max_new_tokens else reply - 1  # a prompt fits if one token of the reply does
        raw = [item for item in items if not item.embedded]
        measured |= zip(raw, self._media.measure_all(raw, use_sound, room - reply, spare), strict=True)
        media = [measured[item] for item in items]
        if any(item.modality != each.extent.modality for item, each in measured.items()):
            conversation = [_as_measured(each, measured) for each in conversation]
            template_ids = self._template.encode(conversation, math.inf, tools, speaking, continuing)
        warnings += [text for each in media for text in each.warnings]
        return _Draft(template_ids, items, media, warnings)

    def _spans(self, token_ids: Tensor, media: list[Measured]) -> Iterator[Span]:
        """Makes each encoder input, and gives it the next free placeholders of its kind."""
        free = {kind: torch.where(token_ids == index)[0] for kind, index in self._layout.placeholders.items()}
        for each in media:
            pairs: list[tuple[Modality, Any]] = [("video", make) for make in each.pairs]
            pictures = each.extent.picture_tokens // max(1, len(pairs))
            for modality, make in (*pairs, *each.makers.items()):
                count = each.extent.sound_tokens if modality == "audio" else pictures
                rows, free[modality] = free[modality][:count], free[modality][count:]
                yield Span(modality, make(), rows.clone())  # a view would pickle all that it is cut from

    def _overflow(self, draft: _Draft, max_new_tokens: int | None) -> InputError | None:
        tokens = draft.tokens()
        room = self._max_model_len - tokens.total()
        reply = 1 if max_new_tokens is None else max_new_tokens
        if reply <= room:
            return None
        shares = ", ".join(f"{count:,} of {kind}" for kind, count in tokens.most_common())
        tracks = sum(each.extent.sound_tokens for each in draft.media if each.extent.interleaved)
        largest = (tokens + Counter(video=-tracks, tracks=tracks)).most_common(1)[0][0]
        cure = f"lower max_new_tokens to {room:,}" if room > 0 else _CURES[largest]
        return InputError(
            f"The prompt has {tokens.total():,} tokens{f' ({shares})' if draft.media else ''} and the reply "
            f"needs {'at least 1' if max_new_tokens is None else f'{reply:,}'}, but max_model_len is "
            f"{self._max_model_len:,}. Either {cure}, or compile with a larger max_model_len.",
            code="context_length_exceeded",
            option="max_new_tokens" if room > 0 else None,
        )


def _as_measured(message: Message, measured: dict[MediaItem, Measured]) -> Message:
    """Gives each item the kind that it turned out to be: a video file that holds only sound is audio."""
    parts = (
        part if isinstance(part, str) else replace(part, modality=measured[part].extent.modality)
        for part in message.parts
    )
    return replace(message, parts=tuple(parts))


def _unencoded(draft: _Draft) -> Iterator[Measured]:
    return (each for item, each in zip(draft.items, draft.media, strict=True) if not item.embedded)


def _count(item: MediaItem, measured: Measured) -> ItemCount:
    pictures, sound = measured.extent.picture_tokens, measured.extent.sound_tokens
    modality = measured.extent.modality
    return ItemCount(place=item.place, modality=modality, tokens=pictures + sound, audio_tokens=sound)
