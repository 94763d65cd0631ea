"""Indexes a video's frames from its packets, and decodes only the packets that chosen frames need."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer

from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.refusals import past_limit
from qwen25_omni_neuron.inputs.sources.damage import damage_warning, frames_in, packets_of

MAX_PACKETS = limits.MAX_SECONDS * 120
_STAMPED = {"mp4", "matroska"}  # containers that give each frame one packet, with the time that it is shown


@dataclass(frozen=True)
class PacketIndex:
    """Says which packet holds each frame. Packets come in decoding order, not in the order shown."""

    stamps: np.ndarray  # each packet's time, in the stream's units
    keys: np.ndarray  # the packets where decoding can start
    shown: np.ndarray  # each frame's packet
    last_duration: int
    end_seconds: float  # of whichever stream ends last

    def needed(self, frames: Sequence[int]) -> np.ndarray:
        """For each packet, whether it lies between one of these frames and the key frame before it."""
        needed = np.zeros(len(self.stamps), bool)
        key_stamps, reached = self.stamps[self.keys], dict[int, int]()
        for packet in self.shown[list(frames)]:
            key = max(0, int(key_stamps.searchsorted(self.stamps[packet], "right")) - 1)
            reached[key] = max(packet, reached.get(key, 0))
        for key, last in reached.items():
            needed[self.keys[key] : last + 1] = True
        return needed


def index_packets(
    item: MediaItem, container: InputContainer, stream: av.VideoStream, first_stamp: int | None
) -> PacketIndex | None:
    """Indexes a stream without decoding it. Returns None where only decoding can find the frames."""
    if first_stamp is None or _STAMPED.isdisjoint(container.format.name.split(",")):
        return None
    stamps, keys, shown = array("q"), array("q"), array("q")
    last, end = (first_stamp, 0), 0.0
    for packet in packets_of(container):
        if not _is_whole(packet):
            continue
        if packet.pts is not None and packet.time_base:
            end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
        if packet.stream.index != stream.index:
            continue
        if packet.pts is None:
            return None
        if packet.is_keyframe:
            keys.append(len(stamps))
        # A clip trimmed without re-encoding keeps packets from before its start.
        if not packet.is_discard and packet.pts >= first_stamp:
            shown.append(len(stamps))
            last = max(last, (packet.pts, packet.duration or 0))
        stamps.append(packet.pts)
        check_frames(item, len(stamps))
    times, order = np.array(stamps), np.array(shown)
    if not keys or not shown or len(np.unique(times[order])) < len(order):
        return None
    return PacketIndex(times, np.array(keys), order[times[order].argsort()], last[1], end)


def decode_needed(
    container: InputContainer, stream: av.VideoStream, needed: np.ndarray
) -> Iterator[av.VideoFrame]:
    """Decodes the packets that `PacketIndex.needed` marked, and skips the rest. Stops at a damaged one."""
    decoder = stream.codec_context
    packets = filter(_is_whole, packets_of(container, stream))
    for packet, now, following in zip(packets, needed, np.append(needed[1:], False), strict=False):
        if not now:
            continue
        for each in [packet] if following else [packet, None]:
            if (frames := frames_in(each, decoder)) is None:
                return
            yield from frames
        if not following:
            decoder.flush_buffers()


class WholeDecode:
    """Iterates over a stream's frames from its start, and counts the frames lost to damage."""

    def __init__(self, item: MediaItem, container: InputContainer, stream: av.VideoStream) -> None:
        self._item = item
        self._frames = self._decode(container, stream)
        self._decoded = self._rejected = self.packets = 0

    def __iter__(self) -> Iterator[av.VideoFrame]:
        return self._frames

    @property
    def damaged(self) -> bool:
        """Whether the decoder has rejected a packet so far."""
        return self._rejected > 0

    def warnings(self) -> tuple[str, ...]:
        """If a packet was rejected, decodes the rest, and warns of the loss or refuses the file."""
        if not self.damaged:
            return ()
        for _ in self._frames:
            pass
        # A decoder also drops, with no error, frames that depend on a rejected one.
        lost = max(self._rejected, self.packets - self._decoded)
        amount = f"{lost:,} of its {self.packets:,} frames"
        return (damage_warning(self._item, lost, self.packets, amount, "a nearby frame fills the gap"),)

    def _decode(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
        for packet in packets_of(container, stream):
            self.packets += packet.size > 0 and not packet.is_discard
            frames = frames_in(packet, stream.codec_context)
            self._rejected += frames is None
            self._decoded += len(frames or ())
            check_frames(self._item, max(self.packets, self._decoded))
            yield from frames or ()


def check_frames(item: MediaItem, count: int) -> None:
    """Refuses a file with too many frames."""
    if count > MAX_PACKETS:
        raise past_limit(item, f"has more frames than the limit of {MAX_PACKETS:,}", "Split it")


def _is_whole(packet: av.Packet) -> bool:
    return packet.size > 0 and not packet.is_corrupt
