"""Flags that several commands share. Each is an option of the Python API, with dashes."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import click

from qwen25_omni_neuron.cli.json_values import JsonValue, ResponseFormat
from qwen25_omni_neuron.cli.output import flag_of
from qwen25_omni_neuron.components.buckets import NO_SIZES
from qwen25_omni_neuron.engine.options import DEFAULT_VOICE, OPTIONS, SCOPE_OPTIONS
from qwen25_omni_neuron.serving.config import SAMPLING_DEFAULTS

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def combined(*flags: Decorator) -> Decorator:
    """Joins several flags into one decorator, keeping their order in --help."""
    return lambda command: reduce(lambda inner, flag: flag(inner), reversed(flags), command)


def parsed_by(parse: Callable[[Any], Any], cure: str) -> Callable[..., Any]:
    """Makes a click callback that parses a flag's value if it is given, and shows `cure` on a ValueError."""

    def callback(_context: click.Context, _flag: click.Parameter, value: Any) -> Any:
        try:
            return None if value in (None, ()) else parse(value)
        except ValueError:
            raise click.BadParameter(cure) from None

    return callback


def _place(values: tuple[str, ...]) -> dict[str, str]:
    return dict(part.split("=", 1) for value in values for part in value.split(","))


def _buckets(values: tuple[str, ...]) -> dict[str, Any]:
    def size(text: str) -> int | tuple[int, ...]:
        return tuple(map(int, text.split("x"))) if "x" in text else int(text)

    pairs = (value.split("=", 1) for value in values)
    return {kind: [] if sizes == NO_SIZES else list(map(size, sizes.split(","))) for kind, sizes in pairs}


def request_flag(name: str) -> Decorator:
    """Makes the flag for one of the engine's request options. The engine checks its range."""
    option, flag = OPTIONS[name], flag_of(name)
    if option.kind is dict:
        value = ResponseFormat() if name == "response_format" else JsonValue()
        return click.option(flag, type=value, metavar="JSON|FILE", help=f"{option.help} {value.hint}")
    if option.kind is bool:
        flag += f"/--no-{flag[2:]}" if option.default is not False else ""
        return click.option(flag, is_flag=True, default=option.default, help=option.help)
    if option.kind is list:
        return click.option(flag, multiple=True, default=option.default, help=f"{option.help} Repeatable.")
    kind = click.Choice(option.choices) if option.choices else option.kind
    return click.option(flag, type=kind, default=option.default, show_default=True, help=option.help)


def _default_flag(name: str, kind: Any, meaning: str) -> Decorator:
    return click.option(flag_of(name), type=kind, help=f"{meaning}, for requests that do not set it.")


def take_load_options(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the values of `load_flags` from `options`, and returns them."""
    return {name: options.pop(name) for name in ("weights", "lora", "chips")}


def voice_for(voice: str | None, speak: str | None) -> str | None:
    """Returns the voice that --voice and --speak ask for, or None for text alone."""
    if voice and not speak:
        raise click.UsageError("--voice needs --speak OUT.wav, or the speech would be lost.")
    return (voice or DEFAULT_VOICE) if speak else None


json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
system_flag = click.option("--system", help="Open the conversation with this system prompt.")
audio_track_flag = click.option(
    "--audio-track",
    type=click.IntRange(1),
    help="Hear this sound track of a file, counted from 1.  [default: the file's default]",
)
revision_flag = click.option("--revision", help="Use this commit, branch or tag of a model on the hub.")
weights_flag = click.option(
    "--weights", metavar="DIR", help="Use this checkpoint: a moved one, or a fine-tune of the same shape."
)

load_flags = combined(
    weights_flag,
    click.option("--lora", metavar="DIR", help="Merge this PEFT LoRA adapter into the weights."),
    click.option(
        "--chips", metavar="IDS", help="The Trainium chips to use, such as 1 or 2-3.  [default: the first]"
    ),
)

service_flags = combined(
    click.option(
        "--served-model-name",
        multiple=True,
        help="A name for clients to ask for. Repeatable.  [default: the name given to `compile`]",
    ),
    click.option(
        "--allow-host",
        "allowed_hosts",
        multiple=True,
        metavar="HOST[:PORT]",
        help="Let requests name URLs on this host. Repeatable.",
    ),
    _default_flag("speech_quality", click.Choice(OPTIONS["speech_quality"].choices), "The quality of speech"),
    _default_flag("max_speech_tokens", int, "The most tokens of speech, at 50 a second"),
    click.option(
        "--exact-prompt",
        is_flag=True,
        default=None,
        help="Leave out Qwen's prompt for speech, for requests that do not set exact_prompt.",
    ),
    _default_flag("max_new_tokens", int, "The most tokens of text"),
    _default_flag("max_pixels", int, "The most pixels of an image or a video's frame"),
    *(
        click.option(
            flag_of(name),
            type=OPTIONS[name].kind,
            help=f"{OPTIONS[name].help} For requests that do not set it.",
        )
        for name in SAMPLING_DEFAULTS
    ),
)

request_flags = combined(
    click.option("--speak", metavar="OUT.wav", help="Speak into this file, or with - stream to a player."),
    # The cache's scope options are left out, as a command has one user. `run` adds continue_final_message.
    *(request_flag(name) for name in OPTIONS if name not in (*SCOPE_OPTIONS, "continue_final_message")),
)

max_model_len_flag = partial(
    click.option, "--max-model-len", help="The most tokens of prompt plus reply.  [default: 8192]"
)
tp_flag = partial(click.option, "--tp", "--tensor-parallel-size", "tensor_parallel_size")

settings_flags = combined(
    revision_flag,
    tp_flag(type=int, help="Split the model over this many cores.  [default: 4 on Trainium, 1 elsewhere]"),
    max_model_len_flag(type=int),
    click.option(
        "--max-num-seqs",
        type=int,
        help="The most requests that run at once.  [default: 16; 4 on cpu, or where memory is short]",
    ),
    click.option(
        "--kv-cache-tokens",
        type=int,
        help="The tokens that the KV cache holds, of all conversations together.  "
        "[default: what the device has room for; 32768 on cpu]",
    ),
    click.option(
        "--dtype",
        type=click.Choice(["auto", "float32", "bfloat16"]),
        help="Precision of the language models and encoders. Speech synthesis has --speech-dtype.  "
        "[default: auto]",
    ),
    click.option(
        "--speech-dtype",
        type=click.Choice(["float32", "bfloat16"]),
        help="Precision of speech synthesis, which turns speech tokens into sound.  "
        "[default: bfloat16; float32 on cpu, or where --dtype is float32]",
    ),
    click.option(
        "--components",
        metavar="A,B",
        help="Build only these parts: thinker (text), vision (images and video), audio (hearing), "
        "talker and dit (both for speech).  [default: all]",
    ),
    click.option(
        "--place",
        multiple=True,
        metavar="COMPONENT=BACKEND",
        callback=parsed_by(_place, "write NAME=VALUE"),
        help="Run one component on another back end, such as dit=cpu or thinker=neuron-native. Repeatable.",
    ),
    click.option(
        "--buckets",
        multiple=True,
        metavar="KIND=SIZES",
        callback=parsed_by(
            _buckets, "write NAME=VALUE, like dit=2,8, thinker_decode=1x8192 or dit_steps=none"
        ),
        help="Compile these input sizes, such as vision=1024,4096, thinker_decode=1x8192 or dit_steps=none. "
        "Repeatable.",
    ),
)
