"""Flags that several commands share. Each is an option of the Python API, with dashes."""

from collections.abc import Callable
from typing import Any

import click

Command = Callable[..., Any]


def combined(*flags: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return apply


json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")

request_flags = combined(
    click.option("--voice", help="Chelsie or Ethan."),
    click.option("--max-new-tokens", type=int, help="[default: 1024, or what the context leaves]"),
    click.option("--max-speech-tokens", type=int, help="50 make a second.  [default: 4096]"),
    click.option("--temperature", type=float, help="[default: 0, which is greedy]"),
    click.option("--top-k", type=int),
    click.option("--top-p", type=float),
    click.option("--repetition-penalty", type=float),
    click.option("--stop", multiple=True, metavar="TEXT", help="End the reply before this text. Repeatable."),
    click.option("--speech-temperature", type=float, help="0 is greedy.  [default: 0.9]"),
    click.option("--use-audio-in-video", is_flag=True, help="Listen to each video's sound track."),
    click.option("--seed", type=int, help="[default: random]"),
)

settings_flags = combined(
    click.option(
        "--tp",
        "--tensor-parallel-size",
        "tensor_parallel_size",
        type=int,
        help="[default: 4 on neuron, 1 on cpu]",
    ),
    click.option("--max-model-len", type=int, help="Tokens of prompt plus reply.  [default: 8192]"),
    click.option("--max-num-seqs", type=int, help="Requests that run at once.  [default: 4]"),
    click.option(
        "--dtype",
        type=click.Choice(["auto", "float32", "bfloat16"]),
        help="Of all but Token2Wav.  [default: auto]",
    ),
    click.option(
        "--speech-dtype", type=click.Choice(["float32", "bfloat16"]), help="Of Token2Wav.  [default: float32]"
    ),
)
