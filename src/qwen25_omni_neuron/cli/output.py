"""Shows a reply as it comes."""

import re
import sys
from collections.abc import Iterable
from typing import TextIO

import click

from qwen25_omni_neuron.cli.speaker import Speaker
from qwen25_omni_neuron.engine.outputs import AudioChunk, Event, Reply, TextDelta

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(events: Iterable[Event], text: TextIO | None, speaker: Speaker | None) -> Reply:
    for event in events:
        if isinstance(event, TextDelta) and text:
            # A model's text must not drive the terminal.
            text.write(_CONTROL.sub("\N{REPLACEMENT CHARACTER}", event.text) if text.isatty() else event.text)
            text.flush()
        elif isinstance(event, AudioChunk) and speaker:
            speaker.write(event.audio)
    assert isinstance(event, Reply)
    if speaker and event.audio is not None:
        speaker.write(event.audio[:0])  # an empty speech is still a valid file
    if text:
        print(file=text, flush=True)
    for warning in event.warnings:
        click.echo(f"Warning: {warning}", file=sys.stderr)
    return event
