"""Decodes a file's sound track packet by packet, so that a bad packet costs only its own sound."""

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import av
from av.container import InputContainer

from qwen25_omni_neuron.inputs.messages.parsing import Item
from qwen25_omni_neuron.inputs.refusals import undecodable, unusable
from qwen25_omni_neuron.inputs.sources.damage import frames_in
from qwen25_omni_neuron.inputs.sources.opening import open_file

_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")  # what lies between files that were joined
_UNSTAMPED = ("mp3", "aac")  # formats that time a packet by counting those before it
_AMR_PAUSES = {"amr_nb": 8, "amr_wb": 9}  # the first frame type that holds no speech
_AMR_SECONDS = 0.02
_EXTENDED = 18  # bytes in a WAV's format chunk, once it has more than the basic fields
_STRAY_BYTES = 2**13  # the largest frame of AAC
_STRAY_SECONDS = 0.1  # this little at a file's end is padding, a tag, or the frame that a recorder stopped in


class Gap(NamedTuple):
    """A stretch of a track for which the decoder gave no sound."""

    seconds: float
    lost: bool  # otherwise the recorder marked it as a pause


def is_big_endian_wav(item: Item) -> bool:
    """Whether the file is a big-endian WAV. Refuses the kind that FFmpeg cannot open."""
    with open_file(item) as file:
        header = file.read(20)
    if header[:4] == b"RIFX" and header[12:16] == b"fmt " and int.from_bytes(header[16:], "big") >= _EXTENDED:
        cause = "is a big-endian (RIFX) WAV with an extended header, which cannot be read"
        raise unusable(item, cause, "Convert it to an ordinary WAV or to FLAC")
    return header[:4] == b"RIFX"


def sound_track(item: Item, container: InputContainer) -> av.AudioStream:
    """The first sound track that has a decoder. A phone can put its spatial sound ahead of the AAC."""
    if not container.streams.audio:
        raise unusable(item, "has no sound in it", "Give an audio file, such as a WAV or MP3")
    for stream in container.streams.audio:
        if stream.codec_context is not None:
            return stream
    raise unusable(item, "has sound in an unknown encoding", "Convert it to WAV, MP3 or AAC")


def decode_track(
    item: Item, container: InputContainer, stream: av.AudioStream, big_endian: bool
) -> Iterator[av.AudioFrame | Gap]:
    """Yields the track's frames in order, with a gap in place of the packets that gave none."""
    decoder = _big_endian(stream.codec_context) if big_endian else stream.codec_context
    unstamped = container.format.name in _UNSTAMPED
    good_bytes, good_seconds, frame_seconds = 0, 0.0, 0.0
    bad_bytes, bad_seconds, failed = 0, 0.0, False  # since the last good packet
    for packet in _packets(container, stream):
        frames = frames_in(packet, decoder)
        stated = float((packet.duration or 0) * (packet.time_base or 0))
        if frames is None and _is_pause(packet, decoder):
            yield Gap(stated or _AMR_SECONDS, lost=False)
        elif frames is None and not bytes(packet).startswith(_TAGS):
            bad_bytes, failed = bad_bytes + packet.size, True
            bad_seconds += stated or frame_seconds
        elif frames:
            if failed and unstamped and good_bytes:  # frames with ruined headers arrive as one packet
                count = round(bad_bytes * good_seconds / good_bytes / frame_seconds)
                bad_seconds = max(1, count) * frame_seconds
            frame_seconds = sum(frame.samples / frame.sample_rate for frame in frames)
            if failed and packet.size:
                yield Gap(bad_seconds or frame_seconds, lost=True)
                bad_bytes, bad_seconds, failed = 0, 0.0, False
            good_bytes, good_seconds = good_bytes + packet.size, good_seconds + frame_seconds
            yield from frames
    if failed and not good_seconds:
        raise undecodable(item, "none of its sound is readable")
    if bad_seconds > _STRAY_SECONDS:
        yield Gap(bad_seconds, lost=True)


def _packets(container: InputContainer, stream: av.AudioStream) -> Iterator[av.Packet]:
    """The track's packets, but for a last one that is cut too short for FFmpeg to find its end."""
    reached = 0
    try:
        for packet in container.demux(stream):
            reached = (packet.pos or 0) + packet.size
            yield packet
    except av.InvalidDataError:
        if not reached or (container.size or math.inf) - reached > _STRAY_BYTES:
            raise


def _is_pause(packet: av.Packet, decoder: av.AudioCodecContext) -> bool:
    """Whether the packet is one of AMR's marks for silence, which FFmpeg's decoders refuse."""
    first_pause = _AMR_PAUSES.get(decoder.codec.canonical_name)
    return first_pause is not None and packet.size > 0 and bytes(packet)[0] >> 3 & 15 >= first_pause


def _big_endian(decoder: av.AudioCodecContext) -> av.AudioCodecContext:
    """The decoder for a big-endian WAV, to whose samples FFmpeg gives the little-endian one."""
    if not (decoder.name.startswith("pcm_") and decoder.name.endswith("le")):
        return decoder
    swapped = cast(av.AudioCodecContext, av.CodecContext.create(f"{decoder.name[:-2]}be", "r"))
    swapped.sample_rate, swapped.layout = decoder.sample_rate, decoder.layout
    return swapped
