"""The prompt that the engine gets for a conversation, and the encoder inputs in it."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Modality = Literal["image", "audio", "video"]


def encoder_of(modality: Modality) -> str:
    """Names the component that encodes this kind of media."""
    return "audio" if modality == "audio" else "vision"


@dataclass(frozen=True, eq=False)
class Pictures:
    """An image or a video, as the vision encoder takes it."""

    patches: Tensor  # [pairs * rows * columns, 1176] float32, in the processor's order
    grid: tuple[int, int, int]  # frame pairs, and the rows and columns of patches in each


@dataclass(frozen=True, eq=False)
class Sound:
    """A clip, as the audio encoder takes it."""

    features: Tensor  # [frames, 128] float32 log-mel


@dataclass(frozen=True, eq=False)
class Encoded:
    """An encoder's output that came with the request."""

    values: Tensor  # [tokens, width] float32
    fingerprint: str  # of the encoder that made it
    name: str  # of its item, for errors


@dataclass(frozen=True, eq=False)
class Span:
    """One encoder input and the prompt rows that its output fills. A video with sound makes two."""

    modality: Modality
    media: Pictures | Sound | Encoded
    rows: Tensor  # [tokens] int64, ascending


@dataclass(frozen=True, eq=False)
class Prompt:
    """A conversation as the model takes it: tokens, their positions, and the media to encode."""

    token_ids: Tensor  # [tokens] int64
    positions: Tensor  # [3, tokens] int64: time, height, width
    spans: tuple[Span, ...]
    warnings: tuple[str, ...]
    system_rows: int = 0  # how many of its first tokens are the system prompt and the tools

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def media_bytes(self) -> int:
        """The memory that its encoder inputs hold."""
        fields = (value for span in self.spans for value in vars(span.media).values())
        return sum(value.nbytes for value in fields if isinstance(value, Tensor))

    def count(self, modality: Modality) -> int:
        """How many of the tokens stand for this kind of media."""
        return sum(len(span.rows) for span in self.spans if span.modality == modality)
