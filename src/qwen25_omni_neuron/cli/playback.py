"""Writes speech as 16-bit mono WAV, to a file or a pipe, as it arrives."""

import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

from qwen25_omni_neuron.cli.paths import check_writable
from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.engine.outputs import Samples, as_pcm16
from qwen25_omni_neuron.errors import InputError

UNKNOWN_LENGTH = 0x7FFFFFF0  # players read such a header to the end of the pipe


class Speaker:
    """`path` is a file, or "-" for standard output. A file is not touched until there is speech for it."""

    def __init__(self, path: str) -> None:
        self.piped = path == "-"
        self._path, self._bytes = Path(path), 0
        self._file: BinaryIO | None = None
        if self.piped and sys.stdout.isatty():
            raise InputError(
                "--speak - writes audio to standard output. Pipe it to a player, such as `| aplay`."
            )
        if not self.piped:
            check_writable(self._path)

    def write(self, samples: Samples) -> None:
        data = as_pcm16(samples).tobytes()
        try:
            if self._file is None:
                self._file = sys.stdout.buffer if self.piped else self._path.open("wb")
                self._file.write(_header(UNKNOWN_LENGTH))
            self._file.write(data)
            self._file.flush()
        except BrokenPipeError:
            raise  # the player has left, which ends the command quietly
        except OSError as error:
            raise InputError(f"Cannot write {self._path}: {error.strerror}.", code="cannot_write") from error
        self._bytes += len(data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None and not self.piped:
            with suppress(OSError), self._file:  # a failure to write has been reported already
                self._file.seek(0)
                self._file.write(_header(self._bytes))


def _header(data_bytes: int) -> bytes:
    pcm_mono_16_bit = struct.pack("<IHHIIHH", 16, 1, 1, SAMPLE_RATE, 2 * SAMPLE_RATE, 2, 16)
    return b"RIFF%sWAVEfmt %sdata%s" % (
        struct.pack("<I", 36 + data_bytes),
        pcm_mono_16_bit,
        struct.pack("<I", data_bytes),
    )
