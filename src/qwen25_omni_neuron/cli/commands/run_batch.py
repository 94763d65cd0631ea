"""`qwen25-omni run-batch`."""

import re
from pathlib import Path
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import load_flags, service_flags, take_load_options
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.serving.config import ServerConfig

DECODE_SECONDS = 3600  # nobody waits on a socket, so this only ends a decoder that hangs


def _shard(_context: click.Context, _flag: click.Parameter, value: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", value)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter("write K/N with K from 1 to N, such as 2/4")
    return int(match[1]), int(match[2])


@click.command("run-batch")
@click.argument("compiled")
@click.option(
    "-i",
    "--input-file",
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="OpenAI Batch lines.",
)
@click.option(
    "-o",
    "--output-file",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The results. A rerun resumes from them.",
)
@click.option("--shard", default="1/1", metavar="K/N", callback=_shard, help="Run share K of N, from 1.")
@service_flags
@load_flags
def run_batch(input_file: Path, output_file: Path, shard: tuple[int, int], **options: Any) -> None:
    """Answer a file of chat and transcription requests with the model in the folder COMPILED."""
    from qwen25_omni_neuron.serving.batch.run import run_batch

    load_options = take_load_options(options)
    config = ServerConfig(load_options=load_options, decode_seconds=DECODE_SECONDS, **options)
    if run_batch(config, input_file, output_file, shard):
        raise click.exceptions.Exit(InputError.exit_code)
