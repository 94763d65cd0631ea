"""The items of a conversation. Their media is read once, however many turns it stays for."""

import asyncio
import base64
import re
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

from qwen25_omni_neuron.inputs.access import Access
from qwen25_omni_neuron.inputs.audio.reading import TOKENS_A_SECOND
from qwen25_omni_neuron.inputs.messages.parsing import items_of, parse_messages
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder
from qwen25_omni_neuron.inputs.prompt.media import Prepared
from qwen25_omni_neuron.inputs.script.sentences import SYLLABLES, words_of
from qwen25_omni_neuron.serving.chat.ignored import ignored_warnings
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.websockets import new_id
from qwen25_omni_neuron.serving.realtime.events import NewCall, NewMessage, NewPart, NewResult
from qwen25_omni_neuron.serving.realtime.formats import Format, from_base64
from qwen25_omni_neuron.serving.service import Service

MAX_CLIP_MS, AUDIO_TOKEN_MS = 300_000, 1000 // TOKENS_A_SECOND
MAX_IMAGE_TOKENS, TOKEN_PIXELS, LOW_DETAIL_PIXELS = 1024, 28 * 28, 512 * 512
PART_TYPES = {
    "system": ("input_text",),
    "user": ("input_text", "input_audio", "input_image"),
    "assistant": ("output_text", "output_audio"),
}
# A usual pace of speech: a character of Chinese, Japanese or Korean is a syllable, and any other a letter.
SYLLABLE_MS, LETTER_MS = 220, 65
_SYLLABLE = re.compile(f"[{SYLLABLES}]")


@dataclass(eq=False)
class Part:
    """A piece of an item's content."""

    type: str
    text: str | None = None  # for sound, its transcript
    media: Prepared | None = None
    sound: bytes = b""  # the user's, as it was sent
    sound_format: Format | None = None
    sound_ms: int = 0  # for a reply, how much has been sent
    fully_spoken: bool = False  # a reply's sound covers all its text

    def as_json(self, with_sound: bool = False) -> dict[str, Any]:
        """The part as the protocol has it."""
        if self.type == "input_image":
            return {"type": self.type}
        sound = {"audio": base64.b64encode(self.sound).decode()} if with_sound and self.sound else {}
        return {
            "type": self.type,
            "transcript" if self.type.endswith("audio") else "text": self.text,
            **sound,
        }

    def for_model(self) -> dict[str, Any]:
        """The part as the prompt builder takes it."""
        return {self.media.extent.modality: self.media} if self.media else {"type": "text", "text": self.text}

    def cut(self, heard_ms: int) -> None:
        """Keeps about the words of a reply that end within `heard_ms`. Nothing tells their true times."""
        words = words_of(self.text or "")
        lengths = (SYLLABLE_MS if _SYLLABLE.search(word) else LETTER_MS * len(word) for word in words)
        ends, heard_ms = list(accumulate(lengths)), min(heard_ms, self.sound_ms)
        usual_ms, sound_ms = (ends[-1], self.sound_ms) if self.fully_spoken and ends else (1, 1)
        heard = (word for word, end in zip(words, ends, strict=True) if end * sound_ms <= heard_ms * usual_ms)
        self.text, self.sound_ms = "".join(heard), heard_ms


@dataclass(eq=False)
class Item:
    """One message."""

    role: str
    parts: list[Part]
    id: str = field(default_factory=partial(new_id, "item"))
    status: str = "completed"
    warnings: list[str] = field(default_factory=list)  # about what the client sent

    def as_json(self, with_sound: bool = False) -> dict[str, Any]:
        """The item as the protocol has it."""
        return {"object": "realtime.item", "id": self.id, "status": self.status, **self._fields(with_sound)}

    def _fields(self, with_sound: bool) -> dict[str, Any]:
        content = [part.as_json(with_sound) for part in self.parts]
        return {"type": "message", "role": self.role, "content": content}


@dataclass(eq=False, kw_only=True)
class CallItem(Item):
    """A call of one of the client's functions."""

    role: str = "assistant"
    parts: list[Part] = field(default_factory=list)
    call_id: str
    name: str
    arguments: str = ""

    def for_model(self) -> dict[str, Any]:
        """The call as the prompt builder takes it."""
        return {"id": self.call_id, "function": {"name": self.name, "arguments": self.arguments}}

    def _fields(self, with_sound: bool) -> dict[str, Any]:
        return {
            "type": "function_call",
            "call_id": self.call_id,
            "name": self.name,
            "arguments": self.arguments,
        }


@dataclass(eq=False, kw_only=True)
class ResultItem(Item):
    """What a function returned."""

    role: str = "tool"
    parts: list[Part] = field(default_factory=list)
    call_id: str
    output: str

    def _fields(self, with_sound: bool) -> dict[str, Any]:
        return {"type": "function_call_output", "call_id": self.call_id, "output": self.output}


def longest_clip_ms(service: Service) -> int:
    """The most sound in one turn. It may take half the context."""
    return min(MAX_CLIP_MS, service.info.max_model_len // 2 * AUDIO_TOKEN_MS)


async def read_item(service: Service, new: NewMessage | NewCall | NewResult, form: Format) -> Item:
    """Makes the item that the client creates, and reads its media."""
    item_id = new.id or new_id("item")
    if isinstance(new, NewCall):
        call_id = new.call_id or new_id("call")
        return CallItem(id=item_id, call_id=call_id, name=new.name, arguments=new.arguments)
    if isinstance(new, NewResult):
        return ResultItem(id=item_id, call_id=new.call_id, output=new.output)
    parts, ignored = [], []
    for index, part in enumerate(new.content):
        place = f"item.content[{index}]"
        types = PART_TYPES[new.role]
        kind = (
            types[0] if part.type == "text" else part.type
        )  # the protocol's older name, which pipecat sends
        if kind not in types:
            message = f"A message with the role {new.role} cannot hold {part.type}. Use {' or '.join(types)}."
            raise HttpError(400, "invalid_item", message, f"{place}.type")
        ignored += part.ignored(place)
        if part.type == "input_image":
            parts.append(await _read_image(service, part, place))
        elif part.type == "input_audio" and (part.audio or part.transcript is None):
            parts.append(await read_sound(service, from_base64(part.audio or "", f"{place}.audio"), form))
            parts[-1].text = part.transcript
        else:
            parts.append(Part(kind, part.transcript or part.text))
    return Item(new.role, parts, item_id, warnings=ignored_warnings(ignored))


async def read_sound(service: Service, sound: bytes, form: Format) -> Part:
    """Makes the part for a clip. Bare samples need no decoder, so no media worker is waited for."""
    if (length := len(sound) // form.bytes_a_ms) > (most := longest_clip_ms(service)):
        message = f"The clip has {length / 1000:g} s, and the limit is {most / 1000:g} s. Split it."
        raise HttpError(400, "limit_exceeded", message)

    def prepare() -> Prepared:
        part = {"type": "audio", "audio": form.decode(sound), "sample_rate": form.rate}
        return _prepare(part, service.access, service.omni.engine.model.prompts)

    return Part(
        "input_audio", media=await asyncio.to_thread(prepare), sound=sound, sound_format=form, sound_ms=length
    )


async def _read_image(service: Service, new: NewPart, place: str) -> Part:
    if not new.image_url:
        raise HttpError(400, "invalid_item", f"{place} needs an image_url, such as a data: URL.", place)
    usual = service.config.max_pixels or min(MAX_IMAGE_TOKENS, service.info.max_model_len // 4) * TOKEN_PIXELS
    pixels = min(usual, LOW_DETAIL_PIXELS) if new.detail == "low" else usual
    part = {"type": "image", "image": new.image_url, "max_pixels": pixels}
    items = items_of(parse_messages([{"role": "user", "content": [part]}], service.access))
    return Part("input_image", media=await service.decode(items, partial(_prepare, part)))


def _prepare(part: Any, access: Access, builder: PromptBuilder) -> Prepared:
    return builder.prepare(part, access)
