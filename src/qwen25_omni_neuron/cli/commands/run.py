"""`qwen25-omni run`."""

import json
import sys
from contextlib import nullcontext
from typing import Any

import click

from qwen25_omni_neuron.cli.conversation import conversation_flags, take_messages
from qwen25_omni_neuron.cli.flags import (
    json_flag,
    load_flags,
    request_flags,
    speech_options,
    take_load_options,
)


@click.command()
@click.argument("compiled")
@conversation_flags
@click.option(
    "--speak", metavar="OUT.wav", help="Speak the reply into this file, or with - stream it to a player."
)
@load_flags
@request_flags
@json_flag
def run(compiled: str, speak: str | None, as_json: bool, **options: Any) -> None:
    """Answer one question with the model in the folder COMPILED."""
    messages = take_messages(options)
    if not as_json or speak:
        options |= speech_options(options["voice"], speak)

    from qwen25_omni_neuron import Omni
    from qwen25_omni_neuron.cli.output import show
    from qwen25_omni_neuron.cli.speaker import Speaker
    from qwen25_omni_neuron.engine.outputs import reply_as_json

    results = sys.stderr if speak == "-" else sys.stdout
    with (
        Speaker(speak) if speak else nullcontext() as speaker,
        # Not preloaded, so that a bad input is reported before any weights are read.
        Omni.load(compiled, preload=False, **take_load_options(options)) as omni,
        # Nobody listens to a file as it is written, so a file gets the exact speech.
        omni.stream(messages, exact_speech=speak != "-", **options) as events,
    ):
        reply = show(events, None if as_json else results, speaker)
    if as_json:
        print(json.dumps(reply_as_json(reply)), file=results)
