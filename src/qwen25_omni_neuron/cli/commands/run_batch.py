"""`qwen25-omni run-batch`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import load_flags, parsed_by, service_flags, take_load_options
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.serving.config import ServerConfig

DECODE_SECONDS = 3600  # no client is waiting, so this only ends a media worker that hangs


def _shard(value: str) -> tuple[int, int]:
    share, shares = map(int, value.split("/"))
    if not 1 <= share <= shares:
        raise ValueError(value)
    return share, shares


_file = partial(click.Path, dir_okay=False, path_type=Path)


@click.command("run-batch")
@click.argument("compiled")
@click.option("-i", "--input-file", required=True, type=_file(exists=True), help="Read requests from here.")
@click.option("-o", "--output-file", required=True, type=_file(), help="Write the results to this file.")
@click.option(
    "--shard",
    default="1/1",
    metavar="K/N",
    callback=parsed_by(_shard, "write K/N with K from 1 to N, such as 2/4"),
    help="Split the requests into N shares, and answer only share K, counted from 1.",
)
@service_flags
@load_flags
def run_batch(input_file: Path, output_file: Path, shard: tuple[int, int], **options: Any) -> None:
    """Answer a file of the requests that the server takes.

    The model is the one in the folder COMPILED, and both files are in OpenAI's Batch format. Run again, it
    keeps each success whose request, local files and model are unchanged, and runs the other lines.
    """
    from qwen25_omni_neuron.serving.batch.run import run_batch

    load_options = take_load_options(options)
    config = ServerConfig(load_options=load_options, decode_seconds=DECODE_SECONDS, **options)
    if run_batch(config, input_file, output_file, shard):
        raise click.exceptions.Exit(InputError.exit_code)
