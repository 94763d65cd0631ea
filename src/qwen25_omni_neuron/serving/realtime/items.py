"""The items of a conversation."""

import base64
import re
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

from qwen25_omni_neuron.inputs.prompt.live import Frame, live_video
from qwen25_omni_neuron.inputs.prompt.media import Prepared
from qwen25_omni_neuron.inputs.script.sentences import SYLLABLES, words_of
from qwen25_omni_neuron.serving.http.websockets import new_id
from qwen25_omni_neuron.serving.realtime.formats import Format

# A usual pace of speech: a character of Chinese, Japanese or Korean is a syllable, and any other a letter.
SYLLABLE_MS, LETTER_MS = 220, 65
_SYLLABLE = re.compile(f"[{SYLLABLES}]")


@dataclass(eq=False)
class Part:
    """A piece of an item's content."""

    type: str
    text: str | None = None  # for sound, its transcript
    media: Prepared | None = None
    frame: Frame | None = None  # a picture, prepared as a video frame too
    sound: bytes = b""  # the user's, as it was sent
    sound_format: Format | None = None
    sound_ms: int = 0  # for a reply, how much has been sent
    fully_spoken: bool = False  # a reply's sound covers all its text
    speed: float = 1  # of a reply's sound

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
        """Truncates a reply to the words heard in `heard_ms`. Word times are estimated from their lengths."""
        words = words_of(self.text or "")
        lengths = (SYLLABLE_MS if _SYLLABLE.search(word) else LETTER_MS * len(word) for word in words)
        ends, heard_ms = list(accumulate(lengths)), min(heard_ms, self.sound_ms)
        usual_ms, sound_ms = (ends[-1], self.sound_ms) if self.fully_spoken and ends else (self.speed, 1)
        heard = (word for word, end in zip(words, ends, strict=True) if end * sound_ms <= heard_ms * usual_ms)
        self.text, self.sound_ms = "".join(heard), heard_ms


@dataclass(eq=False)
class MessageItem:
    """One message."""

    role: str
    parts: list[Part]
    id: str = field(default_factory=partial(new_id, "item"))
    status: str = "completed"
    warnings: list[str] = field(default_factory=list)  # about what the client sent

    def as_json(self, with_sound: bool = False) -> dict[str, Any]:
        """The item as the protocol has it."""
        return {"object": "realtime.item", "id": self.id, "status": self.status, **self._fields(with_sound)}

    def content(self) -> list[dict[str, Any]]:
        """Its parts as the prompt builder takes them."""
        return [part.for_model() for part in self.parts if part.media or part.text]

    def _fields(self, with_sound: bool) -> dict[str, Any]:
        content = [part.as_json(with_sound) for part in self.parts]
        return {"type": "message", "role": self.role, "content": content}


@dataclass(eq=False, kw_only=True)
class FrameItem(MessageItem):
    """A picture that was sent as an item of its own, and so may be a camera's frame."""

    frame: Frame
    at_ms: int  # when it came, in the session's sound
    is_from_camera: bool = False

    @property
    def is_shown(self) -> bool:
        """Whether the model sees it as a still picture, and not only in a turn's video or not at all."""
        return self.parts[0].media is not None

    def hide(self) -> None:
        """Marks it as a camera's frame, and stops showing it as a still picture."""
        self.parts[0].media, self.is_from_camera = None, True


@dataclass(eq=False, kw_only=True)
class TurnItem(MessageItem):
    """A spoken turn. With frames, it is a video that has that sound."""

    role: str = "user"
    start_ms: int  # of the sound that the model hears
    frames: list[FrameItem] = field(default_factory=list)

    def content(self) -> list[dict[str, Any]]:
        if not self.frames or not (sound := self.parts[0].media):
            return super().content()
        times = [each.at_ms - self.start_ms for each in self.frames]
        return [{"video": live_video([each.frame for each in self.frames], times, sound)}]


@dataclass(eq=False, kw_only=True)
class CallItem(MessageItem):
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
class ResultItem(MessageItem):
    """What a function returned."""

    role: str = "tool"
    parts: list[Part] = field(default_factory=list)
    call_id: str
    text: str
    length: int  # in characters, as it was sent. `text` is shorter if the rest did not fit.

    def output(self, most: int | None = None) -> str:
        """What the model reads, or would read if it were shortened to `most` characters."""
        if len(text := self.text[:most]) == self.length:
            return text
        return f"{text}\n[The result is cut here, after {len(text):,} of {self.length:,} characters.]"

    def _fields(self, with_sound: bool) -> dict[str, Any]:
        return {"type": "function_call_output", "call_id": self.call_id, "output": self.output()}
