"""`qwen25-omni encode`."""

import json
from pathlib import Path
from typing import Any

import click

from qwen25_omni_neuron.cli.conversation import MEDIA, media_flags, take_items
from qwen25_omni_neuron.cli.flags import (
    audio_track_flag,
    json_flag,
    load_flags,
    parsed_by,
    request_flag,
    take_load_options,
)
from qwen25_omni_neuron.cli.output import check_writable, print_warnings


def _item_options(values: tuple[str, ...]) -> dict[str, float]:
    pairs = [value.split("=") for value in values]
    return {name.replace("-", "_"): int(text) if text.isdigit() else float(text) for name, text in pairs}


@click.command()
@click.argument("compiled")
@click.argument("output", type=click.Path(path_type=Path))
@media_flags("Encode this {} file or URL.")
@click.option(
    "--option",
    multiple=True,
    metavar="NAME=NUMBER",
    callback=parsed_by(_item_options, "write NAME=NUMBER, such as max_pixels=50176"),
    help="Set how the media is read, such as max_pixels=50176. Repeatable.",
)
@audio_track_flag
@request_flag("use_audio_in_video")
@load_flags
@json_flag
def encode(compiled: str, output: Path, as_json: bool, **flags: Any) -> None:
    """Save the embeddings of one image, sound or video.

    The model in the folder COMPILED encodes it into the safetensors file OUTPUT. Give that file to `run`
    as --image-embeds, --audio-embeds or --video-embeds.
    """
    items = [{**(flags["option"] or {}), **item} for item in take_items(flags, MEDIA)]
    if len(items) != 1:
        raise click.UsageError("Give exactly one --image, --audio or --video.")
    if output.is_file() and output.stat().st_size and output.suffix != ".safetensors":
        raise click.UsageError(f"{output} exists and is not a .safetensors file. Name another output.")
    check_writable(output)

    from qwen25_omni_neuron import Omni

    with Omni.load(compiled, preload=False, **take_load_options(flags)) as omni:
        embedding = omni.encode(items[0], use_audio_in_video=flags["use_audio_in_video"])
    embedding.save(output)
    print_warnings(embedding.warnings)
    fields = {name: getattr(embedding, name) for name in ("modality", "tokens", "warnings")}
    print(json.dumps({"path": str(output), **fields}) if as_json else output)
