"""Turns a conversation into token ids, with one placeholder for each media item."""

import math
import re
from collections import Counter
from dataclasses import replace
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from qwen25_omni_neuron.checkpoint.config import PromptConfig
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem, Message, items_of
from qwen25_omni_neuron.inputs.messages.tool_calls import PastCall
from qwen25_omni_neuron.inputs.prompt.speech import for_speech
from qwen25_omni_neuron.inputs.prompt.tokenizer import load_tokenizer, read_json, wrong_checkpoint
from qwen25_omni_neuron.inputs.prompt.tools import (
    Clean,
    Tools,
    as_plain_turns,
    cleaned,
    escape_tags,
    tool_fields,
    uses_tools,
)
from qwen25_omni_neuron.inputs.refusals import malformed
from qwen25_omni_neuron.inputs.types import Modality, encoder_of

# Counting stops this many tokens past the context. Cutting a text adds a few tokens at each cut, and the
# longest text has 128 cuts, so a text that fits never comes near. Refusing a huge text is thus cheap, but
# the error gives no exact count. `PromptBuilder.count` always reads the whole text.
COUNTING_MARGIN = 4096
DEFAULT_SYSTEM_PROMPT = "You are a helpful assistant."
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
        self._takes_tools = self._renders_tools()
        self._system_prompt = self._own_system_prompt()

    def encode(
        self,
        messages: list[Message],
        max_model_len: float = math.inf,
        tools: Tools | None = None,
        speaking: bool = False,
        continuing: bool = False,
    ) -> list[int]:
        """Returns the token ids. With `continuing`, they end inside the last message, and no turn follows."""
        if continuing:
            _check_continuable(messages[-1])
        try:
            text = self._write(messages, tools or (), speaking, continuing)
        except (TemplateError, TypeError, ValueError) as error:
            refusal = f"The checkpoint's chat template refuses these messages: {error}"
            raise malformed(self._unmask(refusal)) from error
        ids = self.encode_plain(text, max_model_len)
        self._check_placeholders(ids, messages)
        return ids

    def encode_plain(self, text: str, max_model_len: float) -> list[int]:
        """Tokenises a text with markers. Refuses early a text that is far beyond `max_model_len`."""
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
        return ids

    def system_length(self, ids: list[int], turns: int) -> int:
        """How many of a prompt's tokens are in its first `turns`, if it begins with a system turn."""
        opening = [self._markers.get("<|im_start|>"), *self.tokenize("system")]
        closing = self._markers.get("<|im_end|>")
        ends = list(islice((at + 1 for at, token in enumerate(ids) if token == closing), turns))
        return ends[-1] if ids[: len(opening)] == opening and ends else 0

    def _write(self, messages: list[Message], tools: Tools, speaking: bool, continuing: bool) -> str:
        """The prompt's text, with the caller's own markers masked."""
        clean = self._mask_with_tags if uses_tools(messages, tools) else self._mask
        messages = [_with_clean_text(message, clean) for message in _with_speakers(messages)]
        if speaking:  # a template's own way with tools would change the system prompt
            messages, tools = for_speech(as_plain_turns(messages, tools, clean, "")), ()
        elif not self._takes_tools:
            messages, tools = as_plain_turns(messages, tools, clean, self._system_prompt), ()
        turns = [
            {"role": each.role, "content": self._content(each), **tool_fields(each, clean)}
            for each in messages
        ]
        return self._render(turns, cleaned(tools, clean) or None, continuing)

    def _exceeds(self, text: str, room: float) -> bool:
        """Whether a text is known to pass `room` tokens. A long text is counted in slices, to stop early."""
        if len(text) <= _SLICE or room == math.inf:
            return room < 0
        counts = (len(self.tokenize(text[start : start + _SLICE])) for start in range(0, len(text), _SLICE))
        return any(total > room for total in accumulate(counts))

    def tokenize(self, text: str) -> list[int]:
        """Returns the ids of plain text, in which a marker is text too."""
        # Only the batch call releases the GIL, which a short text holds too briefly to matter.
        if len(text) <= _SHORT:
            return self._plain.encode(text, add_special_tokens=False).ids
        return self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _mask(self, text: str) -> str:
        for start, mask in self._masks.items():
            text = text.replace(start, mask)
        return text

    def _mask_with_tags(self, text: str) -> str:
        valid = text.encode(errors="replace").decode()  # a lone surrogate in a tool would pass for a mask
        return self._mask(escape_tags(valid))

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
        parts = message.parts
        if self._takes_items and any(isinstance(part, MediaItem) for part in parts):
            return [
                {"type": "text", "text": part} if isinstance(part, str) else _blank(part.modality)
                for part in parts
            ]
        return "".join(
            part if isinstance(part, str) else "".join(self._slots[part.modality]) for part in parts
        )

    def _renders_items(self) -> bool:
        """Whether the template writes media markers. A text model's does not, so we write them for it."""
        text = self._probe([{"role": "user", "content": [_blank(modality) for modality in self._slots]}])
        return all("".join(slot) in text for slot in self._slots.values())

    def _renders_tools(self) -> bool:
        """Whether the template writes tools, calls and results. Qwen2.5-Omni's does not."""
        function = {
            "name": "f",
            "description": "probed_tool",
            "parameters": {"type": "object", "properties": {}},
        }
        call = Message("assistant", (), (PastCall("probed_id", "probed_call", "{}"),))
        turns = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", **tool_fields(call, str)},
            {"role": "tool", "content": "probed_result", "tool_call_id": "probed_id"},
        ]
        text = self._probe(turns, [{"type": "function", "function": function}])
        return all(f"probed_{part}" in text for part in ("tool", "call", "result"))

    def _own_system_prompt(self) -> str:
        """What the template writes where a conversation has no system prompt."""
        text = self._probe([{"role": "user", "content": "Hi"}])
        found = re.search(r"<\|im_start\|>system\n(.*?)<\|im_end\|>", text, re.DOTALL)
        return found[1] if found else DEFAULT_SYSTEM_PROMPT

    def _probe(self, messages: list[dict[str, Any]], tools: Tools | None = None) -> str:
        try:
            return self._render(messages, tools)
        except (TemplateError, TypeError):
            return ""

    def _render(self, messages: list[dict[str, Any]], tools: Tools | None, continuing: bool = False) -> str:
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=self.source,
            tokenize=False,
            add_generation_prompt=not continuing,
            continue_final_message=continuing,
        )

    def _check_placeholders(self, ids: list[int], messages: list[Message]) -> None:
        items = items_of(messages)
        found = [index for index in ids if index in self.placeholders.values()]
        if found != [self.placeholders[item.modality] for item in items]:
            raise malformed(
                f"The checkpoint's chat template does not place the {len(items)} media items in order. "
                "Move them to user messages, or use Qwen2.5-Omni's own template."
            )


def _check_continuable(last: Message) -> None:
    """Refuses a last message that cannot be continued. Anything after its last text would be lost."""
    ends_in_text = bool(last.parts) and isinstance(last.parts[-1], str) and not last.calls
    if last.role not in ("assistant", "user") or not ends_in_text:
        raise InputError(
            "With continue_final_message, the last message must be the assistant's or the user's, and end in "
            "text. Add a message such as {'role': 'assistant', 'content': 'The answer is'}.",
            code="invalid_message",
            option="continue_final_message",
        )


def _with_speakers(messages: list[Message]) -> list[Message]:
    """Begins each named turn with its speaker's name, since Qwen's template has no place for one."""
    # The model would copy an assistant's name into its reply, and the voices need their exact system prompt.
    # So those two roles are named only where there are several speakers to tell apart.
    speakers = Counter(role for role, name in {(each.role, each.speaker) for each in messages} if name)
    return [
        replace(each, parts=(f"{each.speaker}: ", *each.parts))
        if each.speaker and (each.role == "user" or speakers[each.role] > 1)
        else each
        for each in messages
    ]


def _with_clean_text(message: Message, clean: Clean) -> Message:
    """Applies `clean` to a message's text. Adjacent parts are joined first, as a tag could span them."""
    parts: list[str | MediaItem] = []
    for is_text, run in groupby(message.parts, lambda part: isinstance(part, str)):
        touching = list(run)
        parts += [clean("".join(map(str, touching)))] if is_text else touching
    return replace(message, parts=tuple(parts))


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
