"""Chooses one of a file's sound tracks."""

import av
from av.container import InputContainer
from av.stream import Disposition

from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.refusals import bad_option, unusable

_MOST_LISTED = 8


def sound_track(item: MediaItem, container: InputContainer) -> av.AudioStream:
    """The track that `audio_track` names, or else the one that a player would take."""
    tracks = container.streams.audio
    if not tracks:
        raise unusable(item, "has no sound in it", "Give an audio file, such as a WAV or MP3")
    check_track(item, len(tracks))
    if "audio_track" in item.options:
        track = tracks[int(item.options["audio_track"]) - 1]
    else:  # a phone's spatial sound has no decoder, and can stand ahead of its AAC
        track = max(
            tracks, key=lambda each: (bool(each.codec_context), Disposition.default in each.disposition)
        )
    if track.codec_context is None:
        raise unusable(item, "has sound in an unknown encoding", "Convert it to WAV, MP3 or AAC")
    return track


def check_track(item: MediaItem, count: int) -> None:
    """Refuses an `audio_track` that is not one of the item's `count` tracks."""
    number = item.options.get("audio_track")
    if number is not None and number not in range(1, count + 1):
        cure = f"Give a whole number from 1 to {count}" if count > 1 else "Leave it out"
        raise bad_option(item, f"has no audio_track {number:g}", cure)


def track_warnings(item: MediaItem, container: InputContainer, used: av.AudioStream) -> list[str]:
    """Says which tracks are left out, unless the caller chose one."""
    tracks = container.streams.audio
    if len(tracks) == 1 or "audio_track" in item.options:
        return []
    listed = "; ".join(_describe(number, each) for number, each in enumerate(tracks[:_MOST_LISTED], 1))
    return [
        f"The {item.name} has {len(tracks)} sound tracks ({listed}), and only track "
        f"{tracks.index(used) + 1} is heard. Set audio_track to choose another."
    ]


def _describe(number: int, track: av.AudioStream) -> str:
    tags = (track.metadata.get(name, "und") for name in ("language", "title"))
    facts = [repr(tag[:40]) for tag in tags if tag != "und"]
    return f"{number}: {' '.join(facts) or 'unnamed'}{'' if track.codec_context else ', with no decoder'}"
