"""What a reply comes to, however it was asked for, and how to tell a wrong one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qwen25_omni_neuron import AudioChunk, Reply

PCM_STEPS = 4  # of 32,768: rounding to 16 bits, and float32 sums in another batch
REQUEST_ID = "X-Request-Id"


class FaultError(Exception):
    """The server did something that it must not."""


@dataclass(frozen=True)
class Answer:
    text: str  # and then each call's name and arguments
    pcm: bytes = b""

    def agrees(self, other: "Answer") -> bool:
        if self.text != other.text or len(self.pcm) != len(other.pcm):
            return False
        ours, theirs = (np.frombuffer(each.pcm, "<i2").astype(int) for each in (self, other))
        return np.allclose(ours, theirs, rtol=0, atol=PCM_STEPS)


def of_reply(reply: Reply) -> Answer:
    calls = "".join(call.name + call.arguments for call in reply.tool_calls)
    return Answer(reply.text + calls, b"" if reply.audio is None else to_pcm(reply.audio))


def of_stream(stream: Iterable[Any]) -> Answer:
    *events, reply = stream
    pcm = b"".join(to_pcm(event.audio) for event in events if isinstance(event, AudioChunk))
    return Answer(of_reply(reply).text, pcm)


def to_pcm(samples: np.ndarray) -> bytes:
    return np.round(samples * 32767).astype("<i2").tobytes()


def check_id(headers: Mapping[str, str], sent: str) -> None:
    if headers.get(REQUEST_ID) != sent:
        raise FaultError(f"{'another' if REQUEST_ID in headers else 'no'} request id")
