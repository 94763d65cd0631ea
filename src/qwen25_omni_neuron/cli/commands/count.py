"""`qwen25-omni count`."""

import json
from dataclasses import asdict
from typing import Any

import click

from qwen25_omni_neuron.cli.conversation import conversation_flags, take_messages
from qwen25_omni_neuron.cli.flags import json_flag


@click.command()
@click.argument("model")
@conversation_flags
@click.option("--weights", metavar="DIR", help="A compiled folder's moved checkpoint, or a fine-tune.")
@click.option("--voice", help="With any voice, the system prompt that speech needs is counted.")
@click.option("--max-new-tokens", type=click.IntRange(min=1), help="The room to leave for the reply.")
@click.option("--use-audio-in-video", is_flag=True, help="Count each video's sound track.")
@json_flag
def count(model: str, weights: str | None, voice: str | None, as_json: bool, **options: Any) -> None:
    """Count a prompt's tokens, without loading weights.

    MODEL is a compiled folder, or else a checkpoint or a hub name, which gets the default settings.
    """
    messages = take_messages(options)

    from qwen25_omni_neuron.engine.counting import open_prompts

    counted = open_prompts(model, weights).count(messages, speaking=voice is not None, **options)
    for warning in counted.warnings:
        click.echo(f"Warning: {warning}", err=True)
    if as_json:
        print(json.dumps(asdict(counted)))
        return
    for item in counted.items:
        sound = f", {item.audio_tokens} of them sound" if 0 < item.audio_tokens < item.tokens else ""
        print(f"{item.tokens:>7}  {item.modality} at {item.place}{sound}")
    print(f"{counted.text_tokens:>7}  text and markers")
    print(f"{counted.prompt_tokens:>7}  in all, of a context of {counted.max_model_len}")
