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


def _assignments(values: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in value for value in values):
        raise click.BadParameter("write NAME=VALUE")
    return dict(value.split("=", 1) for value in values)


def _place(_context: click.Context, _flag: click.Parameter, values: tuple[str, ...]) -> dict[str, str] | None:
    return _assignments(tuple(part for value in values for part in value.split(","))) or None


def _buckets(
    _context: click.Context, _flag: click.Parameter, values: tuple[str, ...]
) -> dict[str, Any] | None:
    def size(text: str) -> int | tuple[int, ...]:
        return tuple(map(int, text.split("x"))) if "x" in text else int(text)

    try:
        return {
            kind: list(map(size, sizes.split(","))) for kind, sizes in _assignments(values).items()
        } or None
    except ValueError:
        raise click.BadParameter("write sizes like dit=2,8 or thinker_decode=1x8192,4x8192") from None


json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")

load_flags = combined(
    click.option("--weights", metavar="DIR", help="A moved checkpoint, or a fine-tune of the same shape."),
    click.option("--lora", metavar="DIR", help="A PEFT LoRA adapter to merge into the weights."),
    click.option(
        "--chips", metavar="IDS", help="The Trainium chips to use, such as 1 or 2-3.  [default: the first]"
    ),
)


service_flags = combined(
    click.option("--served-model-name", help="[default: the model as it was named to `compile`]"),
    click.option(
        "--allow-host",
        "allowed_hosts",
        multiple=True,
        metavar="HOST[:PORT]",
        help="Let requests name URLs on this host. Repeatable.",
    ),
)


def take_load_options(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the values of `load_flags` from `options`, and returns them."""
    return {name: options.pop(name) for name in ("weights", "lora", "chips")}


def speech_options(voice: str | None, speak: str | None) -> dict[str, Any]:
    if voice and not speak:
        raise click.UsageError("--voice needs --speak OUT.wav, or the speech would be lost.")
    return {"voice": voice or "Chelsie"} if speak else {}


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
    click.option("--speech-quality", type=click.Choice(["high", "fast"]), help="[default: high]"),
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
    click.option(
        "--components", metavar="A,B", help="Of thinker, vision, audio, talker and dit.  [default: all]"
    ),
    click.option(
        "--place",
        multiple=True,
        metavar="COMPONENT=BACKEND",
        callback=_place,
        help="Such as dit=cpu. Repeatable.",
    ),
    click.option(
        "--buckets",
        multiple=True,
        metavar="KIND=SIZES",
        callback=_buckets,
        help="Such as vision=1024,4096 or thinker_decode=1x8192,4x8192. Repeatable.",
    ),
)
