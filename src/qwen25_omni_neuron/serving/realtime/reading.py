"""Builds conversation items from what a client sends. Media is decoded once, and reused in later turns."""

import asyncio
import math
from functools import partial
from typing import Any

from qwen25_omni_neuron.inputs.access import Access
from qwen25_omni_neuron.inputs.audio.reading import TOKENS_A_SECOND
from qwen25_omni_neuron.inputs.messages.parsing import items_of, parse_messages
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder
from qwen25_omni_neuron.inputs.prompt.live import Still
from qwen25_omni_neuron.inputs.prompt.media import Prepared
from qwen25_omni_neuron.serving.chat.ignored import ignored_warnings
from qwen25_omni_neuron.serving.http.errors import HttpError
from qwen25_omni_neuron.serving.http.websockets import new_id
from qwen25_omni_neuron.serving.realtime.fields import MAX_CHARACTERS
from qwen25_omni_neuron.serving.realtime.formats import Format, from_base64
from qwen25_omni_neuron.serving.realtime.items import CallItem, MessageItem, Part, ResultItem
from qwen25_omni_neuron.serving.realtime.new_items import NewCall, NewMessage, NewPart, NewResult
from qwen25_omni_neuron.serving.service import Service

MAX_CLIP_MS, AUDIO_TOKEN_MS = 300_000, 1000 // TOKENS_A_SECOND
MAX_IMAGE_TOKENS, TOKEN_PIXELS, LOW_DETAIL_PIXELS = 1024, 28 * 28, 512 * 512
# Token limits for a pair of frames: just above Qwen's minimum, and Qwen's maximum for `detail: high`.
FRAME_TOKENS, DETAILED_FRAME_TOKENS = 160, 768
PART_TYPES = {
    "system": ("input_text",),
    "user": ("input_text", "input_audio", "input_image"),
    "assistant": ("output_text", "output_audio"),
}


def longest_clip_ms(service: Service) -> int:
    """The most sound in one turn. It may take half the context."""
    return min(MAX_CLIP_MS, service.info.max_model_len // 2 * AUDIO_TOKEN_MS)


async def read_item(
    service: Service, new: NewMessage | NewCall | NewResult, form: Format, place: str = "item"
) -> MessageItem:
    """Makes the item that the client has sent at this `place` of an event, and reads its media."""
    item_id = new.id or new_id("item")
    if isinstance(new, NewCall):
        call_id = new.call_id or new_id("call")
        return CallItem(id=item_id, call_id=call_id, name=new.name, arguments=new.arguments)
    if isinstance(new, NewResult):
        text, length = new.output[:MAX_CHARACTERS], len(new.output)
        return ResultItem(id=item_id, call_id=new.call_id, text=text, length=length)
    item, ignored, types = MessageItem(new.role, [], item_id), [], PART_TYPES[new.role]
    for index, part in enumerate(new.content):
        path = f"{place}.content[{index}]"
        kind = types[0] if part.type == "text" else part.type  # an older name, which pipecat sends
        if kind not in types:
            message = f"A message with the role {new.role} cannot hold {part.type}. Use {' or '.join(types)}."
            raise HttpError(400, "invalid_item", message, f"{path}.type")
        ignored += part.ignored(path)
        if kind == "input_image":
            read = await _read_image(service, part, path, item.warnings)
        elif kind == "input_audio" and (part.audio or part.transcript is None):
            read = await read_sound(service, from_base64(part.audio or "", f"{path}.audio"), form)
            read.text = part.transcript
        else:
            read = Part(kind, part.transcript or part.text)
        item.parts.append(read)
        item.warnings += read.media.measured.warnings if read.media else ()
    item.warnings += ignored_warnings(ignored)
    return item


async def read_sound(service: Service, sound: bytes, form: Format) -> Part:
    """Makes the part for a clip. Bare samples need no decoder, so no media worker is waited for."""
    if (length := len(sound) // form.bytes_a_ms) > (most := longest_clip_ms(service)):
        message = f"The clip has {length / 1000:g} s, and the limit is {most / 1000:g} s. Split it."
        raise HttpError(400, "limit_exceeded", message)

    def prepare() -> Prepared:
        part: Any = form.as_part(sound)
        return service.omni.engine.model.prompts.prepare(part, service.access)

    return Part(
        "input_audio", media=await asyncio.to_thread(prepare), sound=sound, sound_format=form, sound_ms=length
    )


async def _read_image(service: Service, new: NewPart, place: str, warnings: list[str]) -> Part:
    if not new.image_url:
        raise HttpError(400, "invalid_item", f"{place} needs an image_url, such as a data: URL.", place)
    usual = service.config.max_pixels or min(MAX_IMAGE_TOKENS, service.info.max_model_len // 4) * TOKEN_PIXELS
    pixels = min(usual, LOW_DETAIL_PIXELS) if new.detail == "low" else usual
    part = {"type": "image", "image": new.image_url, "max_pixels": pixels}
    items = items_of(parse_messages([{"role": "user", "content": [part]}], service.access))
    frame_pixels = min(
        pixels, (DETAILED_FRAME_TOKENS if new.detail == "high" else FRAME_TOKENS) * TOKEN_PIXELS
    )
    still = await service.media.decode(items, partial(_read_still, part, frame_pixels))
    media = still.as_image()
    is_asked_for = new.detail == "low" or service.config.max_pixels
    if math.prod(still.original) > pixels and not is_asked_for:
        warnings.append(
            f"The image of {still.original} pixels was scaled down, to leave room for the conversation. "
            f"It has {media.extent.tokens:,} tokens, which the server's --max-pixels would change."
        )
    return Part("input_image", media=media, frame=still.frame)


def _read_still(part: Any, frame_pixels: int, access: Access, builder: PromptBuilder) -> Still:
    return builder.read_still(part, frame_pixels, access)
