"""Tells a damaged packet from a failure of this machine, and decides how much damage is too much."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import av
from av.container import InputContainer
from av.stream import Stream

from qwen25_omni_neuron.inputs.refusals import Named, undecodable

# FFmpeg raises these too, and they say nothing of the file.
NOT_DAMAGE = (MemoryError, av.error.OptionNotFoundError, av.error.FilterNotFoundError)


def packets_of(container: InputContainer, *streams: Stream) -> Iterator[av.Packet]:
    """Yields the packets of these streams, or of all, and then an empty one for each."""
    # After the empty packets, PyAV can raise for a stream that appeared midway, as in a damaged file.
    with suppress(IndexError):
        yield from container.demux(*streams)


def frames_in(packet: av.Packet | None, decoder: av.AudioCodecContext | av.VideoCodecContext) -> Any:
    """Decodes a packet into a list of frames, or returns None if the decoder rejects it."""
    try:
        return decoder.decode(packet)
    except NOT_DAMAGE:
        raise
    except av.FFmpegError:  # each decoder has its own codes for bad data
        return None


def damage_warning(item: Named, lost: float, total: float, amount: str, stand_in: str) -> str:
    """Words the warning for a file that lost `amount`. Refuses the file if that is most of it."""
    if lost > total / 2:
        raise undecodable(item, f"{amount} cannot be read")
    cure = "Use a better copy if you have one"
    return f"The {item.name} is damaged: {amount} cannot be read, and {stand_in}. {cure}."


def early_end_warnings(item: Named, container: InputContainer, end: float) -> tuple[str, ...]:
    """Warns if the last packet of any track ends at `end`, well before the file's header says."""
    stated = (container.duration or 0) / av.time_base
    if stated < end + 0.5:
        return ()
    return (
        f"The {item.name} ends at {end:.1f} s, though its header says {stated:.1f} s. "
        "Check that it was copied whole.",
    )
