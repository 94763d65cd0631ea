"""Decodes a file's sound track packet by packet, so that a bad packet costs only its own sound."""

from collections.abc import Iterator
from typing import NamedTuple

import av
from av.container import InputContainer

from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.refusals import undecodable
from qwen25_omni_neuron.inputs.sources.damage import frames_in, packets_of
from qwen25_omni_neuron.inputs.sources.opening import open_container

_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")  # what lies between files that were joined
# Formats that time a packet by counting those before it.
_UNSTAMPED = ("mp3", "aac", "ac3", "eac3", "dts", "wav")
_AMR_PAUSES = {"amr_nb": 8, "amr_wb": 9}  # the first frame type that holds no speech
_AMR_SECONDS = 0.02
_STRAY_BYTES = 2**13  # the largest frame of AAC
_STRAY_SECONDS = 0.1  # this little at a file's end is padding, a tag, or the frame that a recorder stopped in
_FRAMING_BYTES = 64  # more than Matroska or FLV puts between two packets


class Gap(NamedTuple):
    """A stretch of a track for which the decoder gave no sound. A gap of 0 s has an unknown length."""

    seconds: float
    lost: bool  # otherwise the recorder marked it as a pause


class TrackDecoder:
    """Iterates over a track's frames in order, with a gap in place of the packets that gave none.

    PyAV 18 keeps the padding at the end of an MP4's AAC track and 19 drops it, so such a clip can be a token
    or two longer with 18.
    """

    def __init__(self, item: MediaItem, container: InputContainer, track: av.AudioStream) -> None:
        self._item, self._container, self._track = item, container, track
        self.others_end = 0.0  # the time stamp at which the file's other tracks end, so far
        self.stride = 0  # how far apart, in bytes, the track's latest two packets lie
        self.has_guessed = False  # whether a gap's length was estimated from a variable bit rate
        self._size = container.size or 0
        self._reached = 0  # where the latest packet of any track ends
        self._placed = 0  # bytes that no packet holds, and for which a gap stands

    @property
    def unread(self) -> int:
        """The bytes at the file's end, so far, that neither a packet nor a gap accounts for."""
        return self._size - self._reached - self._placed

    def __iter__(self) -> Iterator[av.AudioFrame | Gap]:
        decoder = self._track.codec_context
        unstamped = self._container.format.name in _UNSTAMPED
        good_bytes, good_seconds, frame_seconds = 0, 0.0, 0.0
        bad_bytes, bad_seconds, failed = 0, 0.0, False  # since the last good packet
        sizes: set[int] = set()
        for packet in self._packets():
            if isinstance(packet, Gap):
                yield packet
                continue
            frames = frames_in(packet, decoder)
            stated = float((packet.duration or 0) * (packet.time_base or 0)) if frames is None else 0
            if frames is None and _is_pause(packet, decoder):
                yield Gap(stated or _AMR_SECONDS, lost=False)
            elif frames is None and not bytes(packet).startswith(_TAGS):
                bad_bytes, failed = bad_bytes + packet.size, True
                bad_seconds += stated or frame_seconds
            elif frames:
                if failed and unstamped and good_bytes:  # frames with ruined headers arrive as one packet
                    bad_bytes += self._skipped_by_adts()
                    count = round(bad_bytes * good_seconds / good_bytes / frame_seconds)
                    bad_seconds = max(1, count) * frame_seconds
                    self.has_guessed |= count > 1 and len(sizes) > 2  # a fixed rate has a padded size too
                frame_seconds = sum(frame.samples / frame.sample_rate for frame in frames)
                if failed and packet.size:
                    yield Gap(bad_seconds or frame_seconds, lost=True)
                    bad_bytes, bad_seconds, failed = 0, 0.0, False
                good_bytes, good_seconds = good_bytes + packet.size, good_seconds + frame_seconds
                sizes.add(packet.size)
                yield from frames
        if failed and not good_seconds:
            raise undecodable(self._item, "none of its sound is readable")
        if bad_seconds > _STRAY_SECONDS:
            yield Gap(bad_seconds, lost=True)

    def _packets(self) -> Iterator[av.Packet | Gap]:
        """The track's packets, and a gap wherever the demuxer passed over bytes, as it does for damage."""
        container = self._container
        indexed = "mov" in container.format.name  # its packets are found by a table, and in any order
        position = previous = 0
        try:
            for packet in packets_of(container):
                start = packet.pos or 0
                if start > position:  # the packets of one page or block share its position
                    if self._reached and start - self._reached > _FRAMING_BYTES and not indexed:
                        yield Gap(0, lost=True)
                    position = self._reached = start
                self._reached += packet.size
                if packet.stream.index == self._track.index:
                    self.stride, previous = position - previous, position
                    yield packet
                elif packet.pts is not None and packet.time_base:
                    end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                    self.others_end = max(self.others_end, end)
        except av.InvalidDataError:  # unless the last packet is cut too short for FFmpeg to find its end
            if not self._reached or self.unread > _STRAY_BYTES:
                raise

    def _skipped_by_adts(self) -> int:
        """The bytes that the raw AAC demuxer skips. It does not say where, so the first gap gets them all."""
        if self._container.format.name != "aac" or self._placed:
            return 0
        with open_container(self._item) as again:
            reached = max((packet.pos or 0) + packet.size for packet in packets_of(again))
        self._placed = max(1, self._size - reached)
        return self._placed


def _is_pause(packet: av.Packet, decoder: av.AudioCodecContext) -> bool:
    """Whether the packet is one of AMR's marks for silence, which FFmpeg's decoders refuse."""
    first_pause = _AMR_PAUSES.get(decoder.codec.canonical_name)
    return first_pause is not None and packet.size > 0 and bytes(packet)[0] >> 3 & 15 >= first_pause
