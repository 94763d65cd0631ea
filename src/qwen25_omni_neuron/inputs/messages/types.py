"""The type of `messages`, for editors and type checkers. docs/inputs.md says what each key means."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict

Source = Any  # a path, a URL, bytes, an open file, a PIL image, an array, a list of frames or an Embedding


class ImageOptions(TypedDict, total=False):
    """The size to which an image, or each frame of a video, is scaled."""

    min_pixels: float
    max_pixels: float
    resized_height: float
    resized_width: float


class AudioOptions(TypedDict, total=False):
    """The track and the seconds of a clip to use, and the rate of an array's samples."""

    audio_start: float
    audio_end: float
    audio_track: int
    sample_rate: float


class VideoOptions(ImageOptions, total=False):
    """The frames of a video to use, their size, and its sound track."""

    total_pixels: float
    fps: float
    nframes: int
    min_frames: int
    max_frames: int
    sample_fps: float
    video_start: float
    video_end: float
    audio_track: int


class _Located(TypedDict, total=False):
    url: Source
    path: Source


class TextPart(TypedDict, total=False):
    """Text in a message."""

    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str
    refusal: str


class ImagePart(ImageOptions, _Located, total=False):
    """An image or its embedding, under one of these keys."""

    type: Literal["image", "image_url", "input_image", "image_pil", "image_embeds"]
    image: Source
    image_url: Source
    image_pil: Source
    image_embeds: Source
    detail: Literal["auto", "low", "high", "original"]


class AudioPart(AudioOptions, _Located, total=False):
    """A clip of sound or its embedding, under one of these keys."""

    type: Literal["audio", "audio_url", "input_audio", "audio_embeds"]
    audio: Source
    audio_url: Source
    input_audio: Source
    audio_embeds: Source


class VideoPart(VideoOptions, _Located, total=False):
    """A video or its embedding, under one of these keys."""

    type: Literal["video", "video_url", "video_embeds"]
    video: Source
    video_url: Source
    video_embeds: Source


# A dict that is first assigned to a variable is inferred as a plain dict, so any Mapping must pass too.
ContentPart = TextPart | ImagePart | AudioPart | VideoPart | Mapping[str, Any]


class ChatMessage(TypedDict):
    """One turn of a conversation."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Sequence[ContentPart]
    name: NotRequired[str]


class CalledFunction(TypedDict):
    """The function that a call names, and its arguments as a JSON string or a dict."""

    name: str
    arguments: str | Mapping[str, Any]


class ToolCallPart(TypedDict, total=False):
    """One call in an assistant's message."""

    id: str
    type: Literal["function"]
    function: CalledFunction


class ToolCallMessage(TypedDict, total=False):
    """An assistant's turn that calls tools."""

    role: Literal["assistant"]
    content: str | Sequence[ContentPart] | None
    tool_calls: Sequence[ToolCallPart]
    name: str


class ToolMessage(TypedDict):
    """The result of a call."""

    role: Literal["tool"]
    tool_call_id: str
    content: str | Sequence[ContentPart]


# mypy infers list[object] where one message's content is a string and another's is a list.
Messages = Sequence[ChatMessage | ToolCallMessage | ToolMessage | Mapping[str, Any]] | list[object]
