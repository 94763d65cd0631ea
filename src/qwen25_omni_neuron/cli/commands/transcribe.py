"""`qwen25-omni transcribe`."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import audio_track_flag, load_flags, request_flag, take_load_options
from qwen25_omni_neuron.cli.output import check_writable, print_warnings

FORMATS = ("text", "srt", "vtt", "json", "verbose_json")


@click.command()
@click.argument("compiled")
@click.argument("audio")
@click.option("-o", "--output-file", default="-", help="Write to this file.  [default: standard output]")
@click.option(
    "--format",
    "text_format",
    type=click.Choice(FORMATS),
    help="Write the transcript in this format.  [default: the file's ending, or text]",
)
@click.option("--language", help="The spoken language: an ISO 639 code or a name.  [default: auto]")
@click.option("--prompt", help="Names and spellings that the recording holds.")
@click.option("--translate", is_flag=True, help="Write an English translation.")
@click.option(
    "--punctuation/--no-punctuation",
    default=None,
    help="Ask the model for punctuation marks.  [default: only for subtitles and translations]",
)
@audio_track_flag
@request_flag("temperature")
@request_flag("seed")
@load_flags
def transcribe(compiled: str, audio: str, output_file: str, text_format: str | None, **options: Any) -> None:
    """Write a recording's transcript or subtitles.

    The model is the one in the folder COMPILED. AUDIO is the path or URL of sound or a video, or - for
    standard input. With -o, an interrupted run resumes when it is started again.
    """
    path, load_options = Path(output_file), take_load_options(options)
    ending = path.suffix[1:].lower()
    text_format = text_format or (ending if ending in FORMATS else "text")
    if output_file != "-":
        check_writable(path)
        if path.resolve() == Path(audio).resolve():
            raise click.UsageError("-o names the recording itself. Name another file.")
    journal_path = None if output_file == "-" else _journal_path(path)

    from qwen25_omni_neuron import Omni
    from qwen25_omni_neuron.transcription.formats import formatted, task_for
    from qwen25_omni_neuron.transcription.journal import Journal

    task = task_for(text_format, **options)
    with Omni.load(compiled, preload=False, **load_options) as omni:
        journal = Journal(journal_path, omni.engine.model.identity(), task) if journal_path else None
        try:
            transcript = omni.run_transcription(sys.stdin.buffer if audio == "-" else audio, task, journal)
        except BaseException:
            if journal_path and journal_path.exists():
                click.echo(f"The finished pieces are in {journal_path}. Run this again to resume.", err=True)
            raise
    body = formatted(transcript, text_format)
    text = json.dumps(body, ensure_ascii=False) if isinstance(body, dict) else body
    with click.open_file(output_file, "w", encoding="utf-8") as file:
        click.echo(text, file, nl=not task.subtitles)
    if journal_path:
        journal_path.unlink(missing_ok=True)
    print_warnings(transcript.warnings)


def _journal_path(output: Path) -> Path | None:
    """Where finished pieces are kept until the output is written. A pipe or a device has no such place."""
    if output.exists() and not output.is_file():
        return None
    path = Path(f"{output.resolve()}.partial.jsonl")
    if not os.access(path.parent, os.W_OK):
        print_warnings(
            [f"{path.parent} is not writable, so this run cannot be resumed if it is interrupted."]
        )
        return None
    return path
