"""`qwen25-omni count`."""

import json
from dataclasses import asdict
from typing import Any

import click

from qwen25_omni_neuron.cli.conversation import conversation_flags, take_messages
from qwen25_omni_neuron.cli.flags import combined, json_flag, request_flag, weights_flag
from qwen25_omni_neuron.cli.output import print_warnings
from qwen25_omni_neuron.engine.options import Options


@click.command()
@click.argument("model")
@conversation_flags
@weights_flag
@combined(
    *map(
        request_flag,
        ("voice", "exact_prompt", "max_new_tokens", "use_audio_in_video", "tools", "continue_final_message"),
    )
)
@json_flag
def count(model: str, weights: str | None, voice: str | None, as_json: bool, **options: Any) -> None:
    """Count a prompt's tokens, without loading weights.

    MODEL is a compiled folder, or else a checkpoint or a hub name, which gets the default settings.
    Give the flags that you would give `run`: a voice and tools lengthen the prompt, and the reply needs room.
    """
    messages, speaking = take_messages(options), not options.pop("exact_prompt") and voice is not None
    options["tools"] = Options(**options).tools  # this also refuses a value out of range
    options["continuing"] = options.pop("continue_final_message")

    from qwen25_omni_neuron.engine.counting import open_prompts

    counted = open_prompts(model, weights).count(messages, speaking=speaking, **options)
    print_warnings(counted.warnings)
    if as_json:
        print(json.dumps(asdict(counted)))
        return
    for item in counted.items:
        sound = f", {item.audio_tokens} of them sound" if 0 < item.audio_tokens < item.tokens else ""
        print(f"{item.tokens:>7}  {item.modality} at {item.place}{sound}")
    print(f"{counted.text_tokens:>7}  text and markers")
    print(f"{counted.prompt_tokens:>7}  in all, of a context of {counted.max_model_len}")
