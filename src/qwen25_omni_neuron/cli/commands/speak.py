"""`qwen25-omni speak`."""

import sys
from pathlib import Path
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import combined, load_flags, request_flag, take_load_options
from qwen25_omni_neuron.cli.output import check_writable, print_warnings
from qwen25_omni_neuron.engine.options import SPEECH_OPTIONS
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.limits import MAX_SPOKEN_CHARACTERS

FORMATS = ("wav", "pcm", "mp3", "flac", "opus", "aac")


@click.command()
@click.argument("compiled")
@click.argument("text")
@click.option("-o", "--output-file", required=True, help="Speak into this file, or with - to a player.")
@click.option(
    "--format",
    "audio_format",
    type=click.Choice(FORMATS),
    help="Encode the speech in this format.  [default: the file's ending, or wav]",
)
@combined(*map(request_flag, SPEECH_OPTIONS))
@load_flags
def speak(compiled: str, text: str, output_file: str, audio_format: str | None, **options: Any) -> None:
    """Read a text aloud, word for word.

    The model is the one in the folder COMPILED. A TEXT of - is read from standard input.
    """
    path, piped = Path(output_file), output_file == "-"
    audio_format = audio_format or path.suffix[1:].lower() or "wav"
    if audio_format not in FORMATS:
        raise click.UsageError(f"The ending {path.suffix} is none of {', '.join(FORMATS)}. Give --format.")
    if not piped:
        check_writable(path)
    elif sys.stdout.isatty():
        raise click.UsageError("-o - writes audio to standard output. Pipe it to a player, as in `| aplay`.")
    text = _standard_input() if text == "-" else text

    from qwen25_omni_neuron import Omni
    from qwen25_omni_neuron.cli.playback import pipe_speech, save_speech

    with Omni.load(compiled, preload=False, **take_load_options(options)) as omni:
        if piped:
            with omni.stream_speech(text, **options) as events:
                reply = pipe_speech(events, audio_format)
        else:
            save_speech(reply := omni.speak(text, **options), audio_format, path)
    print_warnings(reply.warnings)


def _standard_input() -> str:
    most_bytes = 4 * MAX_SPOKEN_CHARACTERS
    if len(data := sys.stdin.buffer.read(most_bytes + 1)) > most_bytes:
        message = f"The text has more than {MAX_SPOKEN_CHARACTERS:,} characters. Split it."
        raise InputError(message, code="limit_exceeded")
    return data.decode("utf-8-sig", "surrogateescape")  # the engine refuses what is not UTF-8
