"""`qwen25-omni encode`."""

import json
from pathlib import Path
from typing import Any

import click

from qwen25_omni_neuron.cli.conversation import MEDIA, SOURCE
from qwen25_omni_neuron.cli.flags import combined, json_flag, load_flags, take_load_options
from qwen25_omni_neuron.cli.paths import check_writable


def _item_options(
    _context: click.Context, _flag: click.Parameter, values: tuple[str, ...]
) -> dict[str, float]:
    try:
        pairs = [value.split("=") for value in values]
        return {name.replace("-", "_"): int(text) if text.isdigit() else float(text) for name, text in pairs}
    except ValueError:
        raise click.BadParameter("write NAME=NUMBER, such as max_pixels=50176") from None


@click.command()
@click.argument("compiled")
@click.argument("output", type=click.Path(path_type=Path))
@combined(*(click.option(f"--{kind}", multiple=True, type=SOURCE, help="Or a URL.") for kind in MEDIA))
@click.option(
    "--option",
    multiple=True,
    metavar="NAME=NUMBER",
    callback=_item_options,
    help="An item option, such as max_pixels=50176. Repeatable.",
)
@click.option("--use-audio-in-video", is_flag=True, help="Encode the video's sound track too.")
@load_flags
@json_flag
def encode(
    compiled: str,
    output: Path,
    option: dict[str, float],
    use_audio_in_video: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Save the encoder's output for one image, clip or video, as the safetensors file OUTPUT."""
    items = [{**option, "type": kind, kind: source} for kind in MEDIA for source in flags[kind]]
    if len(items) != 1:
        raise click.UsageError("Give exactly one --image, --audio or --video.")
    if output.is_file() and output.stat().st_size and output.suffix != ".safetensors":
        raise click.UsageError(f"{output} exists and is not a .safetensors file. Name another output.")
    check_writable(output)

    from qwen25_omni_neuron import Omni

    with Omni.load(compiled, preload=False, **take_load_options(flags)) as omni:
        embedding = omni.encode(items[0], use_audio_in_video=use_audio_in_video)
    embedding.save(output)
    for warning in embedding.warnings:
        click.echo(f"Warning: {warning}", err=True)
    fields = {name: getattr(embedding, name) for name in ("modality", "tokens", "warnings")}
    print(json.dumps({"path": str(output), **fields}) if as_json else output)
