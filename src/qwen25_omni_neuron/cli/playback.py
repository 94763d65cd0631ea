"""Writes a reply as it arrives: its text to the terminal, and its speech to a file or a pipe."""

import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self, TextIO

from qwen25_omni_neuron.cli.output import check_writable, print_warnings
from qwen25_omni_neuron.engine.outputs import (
    AudioChunk,
    Event,
    Reply,
    Samples,
    TextDelta,
    TokenLogprob,
    ToolCallDelta,
    as_pcm16,
)
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.serving.audio_formats import FileEncoder, encode_file, wav_header

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class WavWriter:
    """Writes 16-bit mono WAV to a file, or for "-" to standard output. No file is touched before `write`."""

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
        """Appends the samples and flushes them, so that a player gets them at once."""
        data = as_pcm16(samples).tobytes()
        try:
            if self._file is None:
                self._file = sys.stdout.buffer if self.piped else self._path.open("wb")
                self._file.write(wav_header())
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
                self._file.write(wav_header(self._bytes))


def show(events: Iterable[Event], text: TextIO | None, wav: WavWriter | None) -> Reply:
    """Writes a stream's text, calls and speech as they arrive, then its warnings. Returns the whole reply."""
    calls_begun, gap = 0, ""
    for event in events:
        if isinstance(event, TextDelta) and text and event.text:
            _write(event.text, text)
            gap = "" if event.text.endswith("\n") else "\n"
        elif isinstance(event, ToolCallDelta) and text:
            opening = f"{gap}{event.name} " if event.index == calls_begun else ""
            _write(opening + event.arguments, text)
            calls_begun, gap = event.index + 1, "\n"
        elif isinstance(event, AudioChunk) and wav:
            wav.write(event.audio)
    assert isinstance(event, Reply)
    if wav and event.audio is not None:
        wav.write(event.audio[:0])  # an empty speech is still a valid file
    if text:
        print("", *map(_logprob_line, event.logprobs or ()), sep="\n", file=text, flush=True)
    print_warnings(event.warnings)
    if wav and event.tool_calls and not event.text.strip():
        print_warnings(["Nothing was spoken, because the reply holds only tool calls."])
    return event


def _write(piece: str, text: TextIO) -> None:
    # A model's text must not drive the terminal.
    text.write(_CONTROL.sub("\N{REPLACEMENT CHARACTER}", piece) if text.isatty() else piece)
    text.flush()


def _logprob_line(chosen: TokenLogprob) -> str:
    likeliest = ", ".join(f"{each.token!r} {each.logprob:.3f}" for each in chosen.top_logprobs)
    return f"{chosen.logprob:8.3f}  {chosen.token!r:16}  {likeliest}".rstrip()


def pipe_speech(events: Iterable[Event], audio_format: str) -> Reply:
    """Writes a stream's speech to standard output as it arrives. Returns the whole reply."""
    encoder = FileEncoder(audio_format)
    for event in events:
        if isinstance(event, AudioChunk | Reply):
            sys.stdout.buffer.write(
                encoder.finish() if isinstance(event, Reply) else encoder.push(event.audio)
            )
            sys.stdout.buffer.flush()
    assert isinstance(event, Reply)
    return event


def save_speech(reply: Reply, audio_format: str, path: Path) -> None:
    """Writes a reply's speech to a file."""
    assert reply.audio is not None
    try:
        path.write_bytes(encode_file(audio_format, reply.audio))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.", code="cannot_write") from error
