"""Tells a damaged packet from a failure of this machine, and decides how much damage is too much."""

from typing import Any

import av

from qwen25_omni_neuron.inputs.refusals import Named, undecodable


def frames_in(packet: av.Packet | None, decoder: av.AudioCodecContext | av.VideoCodecContext) -> Any:
    """Decodes a packet into a list of frames, or returns None if the decoder rejects it."""
    try:
        return decoder.decode(packet)
    except MemoryError:  # FFmpeg's own is an FFmpegError too
        raise
    except av.FFmpegError:  # each decoder has its own codes for bad data
        return None


def damage_warning(item: Named, lost: float, total: float, amount: str, stand_in: str) -> str:
    """Words the warning for a file that lost `amount`. Refuses the file if that is most of it."""
    if lost > total / 2:
        raise undecodable(item, f"{amount} cannot be read")
    cure = "Use a better copy if you have one"
    return f"The {item.name} is damaged: {amount} cannot be read, and {stand_in}. {cure}."
