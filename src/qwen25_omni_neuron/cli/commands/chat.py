"""`qwen25-omni chat`."""

from contextlib import nullcontext
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import load_flags, request_flags, system_flag, take_load_options, voice_for


@click.command()
@click.argument("compiled")
@system_flag
@request_flags
@load_flags
def chat(compiled: str, system: str | None, speak: str | None, **options: Any) -> None:
    """Hold a conversation with the model in the folder COMPILED."""
    options["voice"] = voice_for(options["voice"], speak)

    from qwen25_omni_neuron import Omni
    from qwen25_omni_neuron.cli.chat_session import ChatSession
    from qwen25_omni_neuron.cli.playback import WavWriter

    with (
        WavWriter(speak) if speak else nullcontext() as wav,
        Omni.load(compiled, **take_load_options(options)) as omni,
    ):
        ChatSession(omni, system, wav, **options).run()
