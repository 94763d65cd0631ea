"""Turns a conversation into token ids, with one placeholder for each media item."""

import math
import re
from itertools import accumulate
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from qwen25_omni_neuron.checkpoint.config import PromptConfig
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.messages.parsing import Item, Message, items_of
from qwen25_omni_neuron.inputs.prompt.tokenizer import load_tokenizer, read_json, wrong_checkpoint
from qwen25_omni_neuron.inputs.refusals import malformed
from qwen25_omni_neuron.inputs.types import Modality, encoder_of

# Counting stops this many tokens past the context. Cutting a text adds a few tokens at each cut, and the
# longest text has 128 cuts, so a text that fits never comes near.
COUNTING_MARGIN = 4096
_SLICE = 2**15  # characters counted at a time
_SHORT = 2**11  # characters that take about a millisecond to tokenise


class ChatTemplate:
    """Applies a checkpoint's chat template and tokenizer. A marker that a user types stays plain text."""

    def __init__(self, folder: Path, config: PromptConfig) -> None:
        self.tokenizer = load_tokenizer(folder)
        self.source = _load_template(folder, self.tokenizer)
        self.placeholders: dict[Modality, int] = {
            "image": config.image_token_index,
            "audio": config.audio_token_index,
            "video": config.video_token_index,
        }
        added = self.tokenizer.added_tokens_decoder
        ids = {token.content: index for index, token in added.items()}
        self._slots = {modality: self._slot(modality) for modality in self.placeholders}
        media = {marker for slot in self._slots.values() for marker in slot}
        if not media <= ids.keys():
            raise wrong_checkpoint(f"The tokenizer in {folder} lacks Qwen2.5-Omni's media markers")
        self.audio_markers = ids[self._slots["audio"][0]], ids[self._slots["audio"][2]]

        self._markers = {text: index for text, index in ids.items() if added[index].special or text in media}
        longest_first = sorted(self._markers, key=len, reverse=True)
        self._marker_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self._plain = _plain_tokenizer(self.tokenizer, longest_first)
        # While the template runs, each typed character that could begin a marker is swapped for a lone
        # surrogate, which no valid text holds.
        starts = {marker[0] for marker in self._markers}
        self._masks = {start: chr(0xD800 + index) for index, start in enumerate(starts)}
        self._takes_items = self._renders_items()

    def encode(self, messages: list[Message], max_model_len: float = math.inf) -> list[int]:
        """Returns the token ids. Refuses text that is far beyond `max_model_len` without reading it all."""
        try:
            text = self._render([{"role": each.role, "content": self._content(each)} for each in messages])
        except (TemplateError, TypeError) as error:
            refusal = f"The checkpoint's chat template refuses these messages: {error}"
            raise malformed(self._unmask(refusal)) from error
        ids: list[int] = []
        for piece in self._marker_pattern.split(text):
            if piece in self._markers:
                ids.append(self._markers[piece])
                continue
            piece = self._unmask(piece)
            if self._exceeds(piece, max_model_len + COUNTING_MARGIN - len(ids)):
                raise InputError(
                    f"The text has far more tokens than max_model_len, which is {max_model_len:,}. "
                    "Either shorten the text, or compile with a larger max_model_len.",
                    code="context_length_exceeded",
                )
            ids += self.tokenize(piece)
        self._check_placeholders(ids, messages)
        return ids

    def _exceeds(self, text: str, room: float) -> bool:
        """Whether a text is known to pass `room` tokens. A long one is counted in slices, until it does."""
        if len(text) <= _SLICE or room == math.inf:
            return room < 0
        counts = (len(self.tokenize(text[start : start + _SLICE])) for start in range(0, len(text), _SLICE))
        return any(total > room for total in accumulate(counts))

    def tokenize(self, text: str) -> list[int]:
        """Returns the ids of plain text, in which a marker is text too."""
        # Only the batch call lets other threads run. A short text is done before they would notice.
        if len(text) <= _SHORT:
            return self._plain.encode(text, add_special_tokens=False).ids
        return self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _mask(self, text: str) -> str:
        for start, mask in self._masks.items():
            text = text.replace(start, mask)
        return text

    def _unmask(self, text: str) -> str:
        for start, mask in self._masks.items():
            text = text.replace(mask, start)
        return text

    def _slot(self, modality: Modality) -> tuple[str, str, str]:
        """An item's opening marker, placeholder and closing marker."""
        opening, closing = (
            str(getattr(self.tokenizer, f"{name}_token", None) or f"<|{name}|>")
            for name in (f"{encoder_of(modality)}_bos", f"{encoder_of(modality)}_eos")
        )
        return opening, self.tokenizer.convert_ids_to_tokens(self.placeholders[modality]), closing

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        parts = [self._mask(part) if isinstance(part, str) else part for part in message.parts]
        if self._takes_items and any(isinstance(part, Item) for part in parts):
            return [
                {"type": "text", "text": part} if isinstance(part, str) else _blank(part.modality)
                for part in parts
            ]
        return "".join(
            part if isinstance(part, str) else "".join(self._slots[part.modality]) for part in parts
        )

    def _renders_items(self) -> bool:
        """Whether the template writes media markers. A text model's does not, so we write them for it."""
        try:
            text = self._render([{"role": "user", "content": [_blank(modality) for modality in self._slots]}])
        except (TemplateError, TypeError):
            return False
        return all("".join(slot) in text for slot in self._slots.values())

    def _render(self, messages: list[dict[str, Any]]) -> str:
        return self.tokenizer.apply_chat_template(
            messages, chat_template=self.source, tokenize=False, add_generation_prompt=True
        )

    def _check_placeholders(self, ids: list[int], messages: list[Message]) -> None:
        items = items_of(messages)
        found = [index for index in ids if index in self.placeholders.values()]
        if found != [self.placeholders[item.modality] for item in items]:
            raise malformed(
                f"The checkpoint's chat template does not place the {len(items)} media items in order. "
                "Move them to user messages, or use Qwen2.5-Omni's own template."
            )


def _blank(modality: Modality) -> dict[str, str]:
    return {"type": modality, modality: ""}


def _load_template(folder: Path, tokenizer: Any) -> str:
    # The tokenizer has already read chat_template.jinja, or else its own config.
    source = read_json(folder / "chat_template.json").get("chat_template") or tokenizer.chat_template
    if isinstance(source, dict):
        source = source.get("default")
    if not source or not isinstance(source, str):
        raise wrong_checkpoint(f"{folder} has no chat template (chat_template.json or chat_template.jinja)")
    return source


def _plain_tokenizer(tokenizer: Any, markers: list[str]) -> Tokenizer:
    """A copy that treats markers as plain text. Nothing changes it afterwards, so threads can share it."""
    plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    plain.add_special_tokens(markers)
    plain.encode_special_tokens = True
    plain.no_truncation()
    plain.no_padding()
    return plain
