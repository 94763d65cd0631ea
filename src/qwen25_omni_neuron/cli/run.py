"""`qwen25-omni run`."""

import json
from pathlib import Path
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import json_flag, load_flags, request_flags, take_load_options

DEFAULT_VOICE = "Chelsie"
MEDIA_FILE = click.Path(exists=True, dir_okay=False)


@click.command()
@click.argument("compiled")
@click.option("--prompt", help="What to ask. It follows the media.")
@click.option("--system", help="A system prompt.")
@click.option("--image", multiple=True, type=MEDIA_FILE, help="Repeatable.")
@click.option("--audio", multiple=True, type=MEDIA_FILE, help="Repeatable.")
@click.option("--video", multiple=True, type=MEDIA_FILE, help="Repeatable.")
@click.option(
    "--speak", metavar="OUT.wav", type=click.Path(path_type=Path), help="Speak the reply into this file."
)
@load_flags
@request_flags
@json_flag
def run(
    compiled: str, prompt: str | None, system: str | None, speak: Path | None, as_json: bool, **options: Any
) -> None:
    """Answer one question with the model in the folder COMPILED."""
    content = [
        {"type": kind, kind: path} for kind in ("image", "audio", "video") for path in options.pop(kind)
    ]
    if prompt is not None:
        content.append({"type": "text", "text": prompt})
    if not content:
        raise click.UsageError("Give --prompt, --image, --audio or --video.")
    if options["voice"] and not (speak or as_json):
        raise click.UsageError("The speech of --voice would be lost. Add --speak OUT.wav.")
    messages: list[dict[str, Any]] = [{"role": "user", "content": content}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})

    from qwen25_omni_neuron import Omni
    from qwen25_omni_neuron.cli.wav import check_writable, write_wav
    from qwen25_omni_neuron.engine.events import reply_as_json

    if speak:
        check_writable(speak)
        options["voice"] = options["voice"] or DEFAULT_VOICE
    # Not preloaded, so that a bad input is reported before any weights are read.
    with Omni.load(compiled, preload=False, **take_load_options(options)) as omni:
        reply = omni.generate(messages, **options)
    for warning in reply.warnings:
        click.echo(f"Warning: {warning}", err=True)
    click.echo(json.dumps(reply_as_json(reply)) if as_json else reply.text)
    if speak and reply.audio is not None:
        write_wav(speak, reply.audio, reply.sample_rate)
