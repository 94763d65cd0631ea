"""`qwen25-omni score`."""

import json
from typing import Any

import click

from qwen25_omni_neuron.cli.conversation import conversation_flags, take_messages
from qwen25_omni_neuron.cli.flags import combined, json_flag, load_flags, request_flag, take_load_options
from qwen25_omni_neuron.cli.output import print_warnings
from qwen25_omni_neuron.engine.options import SCOPE_OPTIONS, SCORE_OPTIONS


@click.command()
@click.argument("compiled")
@click.option("--choice", "choices", multiple=True, required=True, help="A text to score. Give one for each.")
@conversation_flags
@combined(*(request_flag(name) for name in SCORE_OPTIONS if name not in SCOPE_OPTIONS))
@load_flags
@json_flag
def score(compiled: str, choices: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Score choices of reply with the model in the folder COMPILED."""
    messages = take_messages(options)

    from qwen25_omni_neuron import Omni

    with Omni.load(compiled, preload=False, **take_load_options(options)) as omni:
        scores = omni.score(messages, choices, **options)
    print_warnings(scores.warnings)
    if as_json:
        print(json.dumps(scores.as_json()))
        return
    print("probability    logprob  choice")
    for each in scores:
        print(f"{each.probability:11.4f} {each.logprob:10.4f}  {json.dumps(each.choice, ensure_ascii=False)}")
