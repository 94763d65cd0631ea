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
    request_flag,
    request_flags,
    take_load_options,
    voice_for,
)


@click.command()
@click.argument("compiled")
@conversation_flags
@request_flags
@request_flag("continue_final_message")
@load_flags
@json_flag
def run(compiled: str, speak: str | None, as_json: bool, **options: Any) -> None:
    """Answer one question with the model in the folder COMPILED."""
    messages = take_messages(options)
    if not as_json or speak:
        options["voice"] = voice_for(options["voice"], speak)

    from qwen25_omni_neuron import Omni
    from qwen25_omni_neuron.cli.playback import WavWriter, show
    from qwen25_omni_neuron.engine.outputs import reply_as_json

    results = sys.stderr if speak == "-" else sys.stdout
    with (
        WavWriter(speak) if speak else nullcontext() as wav,
        # Not preloaded, so that a bad input is reported before any weights are read.
        Omni.load(compiled, preload=False, **take_load_options(options)) as omni,
        # Nobody listens to a file as it is written, so a file gets the exact speech.
        omni.stream(messages, exact_speech=speak != "-", **options) as events,
    ):
        reply = show(events, None if as_json else results, wav)
    if as_json:
        print(json.dumps(reply_as_json(reply)), file=results)
