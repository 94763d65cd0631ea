"""Handles the WAV files that FFmpeg gets wrong: big-endian ones, and those that are cut short."""

import os
from collections.abc import Iterator
from typing import BinaryIO

import soundfile

from qwen25_omni_neuron.inputs.audio.timeline import BLOCK, TimedSound, check_format
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.refusals import undecodable
from qwen25_omni_neuron.inputs.sources.opening import check_seconds, open_file

_UNKNOWN_BYTES = 0x7F000000  # a recorder that writes to a pipe states about 2 or 4 GiB


def is_big_endian(file: BinaryIO) -> bool:
    """Whether the file is a RIFX, of which FFmpeg misreads some kinds and refuses the others."""
    file.seek(0)
    return file.read(4) == b"RIFX"


def read_big_endian(item: MediaItem) -> Iterator[TimedSound]:
    """Yields the sound of a RIFX."""
    try:
        with open_file(item) as file, soundfile.SoundFile(file) as wav:
            check_format(item, wav.samplerate, wav.channels)
            check_seconds(item, wav.frames / wav.samplerate)
            blocks = wav.blocks(BLOCK, frames=wav.frames, dtype="float32", always_2d=True)
            for index, block in enumerate(blocks):
                yield TimedSound(wav.samplerate, index * BLOCK / wav.samplerate, block)
    except soundfile.LibsndfileError as error:
        raise undecodable(item, error.error_string.rstrip(".")) from error


def cut_warnings(item: MediaItem, file: BinaryIO) -> list[str]:
    """Warns of a WAV that is shorter than its header says, which is read without complaint."""
    file.seek(0)
    header, size = file.read(12), file.seek(0, os.SEEK_END)
    stated = int.from_bytes(header[4:8], "big" if is_big_endian(file) else "little")
    if header[:4] + header[8:] not in (b"RIFFWAVE", b"RIFXWAVE") or not size < stated < _UNKNOWN_BYTES:
        return []
    return [
        f"The {item.name} has only {size:,} of its {stated + 8:,} bytes, so its end is lost. Copy it again."
    ]
