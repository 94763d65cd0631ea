"""`qwen25-omni vllm`"""

from functools import partial
from pathlib import Path

import click

_COUNT = click.IntRange(min=1)
_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- VLLM_FLAGS]")
@click.option("--revision", help="A branch, tag or commit on the hub.")
@click.option(
    "--prepare-only", type=_FOLDER, metavar="DIR", help="Write the view here and print the command."
)
@click.option(
    "--cache-dir",
    type=_FOLDER,
    metavar="DIR",
    help="For views and compiled artifacts.  [default: ~/.cache/qwen25-omni-neuron/vllm]",
)
@click.option("--tp", "--tensor-parallel-size", "tensor_parallel_size", type=_COUNT, default=4)
@click.option("--max-model-len", type=_COUNT, help="Tokens of prompt plus reply.  [default: 8192]")
@click.option("--max-num-seqs", type=_COUNT, default=4, help="Requests that run at once.")
@click.option("--dtype", type=click.Choice(["float32", "bfloat16"]), default="bfloat16")
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000)
def vllm(
    model: str,
    arguments: tuple[str, ...],
    revision: str | None,
    prepare_only: Path | None,
    cache_dir: Path | None,
    **options: int | str | None,
) -> None:
    """Serve the Thinker, text only, through vllm-neuron.

    MODEL is a checkpoint folder or a hub name. Flags after `--` go to vLLM, and win over ours.
    For images, audio, video or speech, use `serve`.
    """
    from qwen25_omni_neuron.vllm_plugin.launch import Launch

    given = {name: value for name, value in options.items() if value is not None}
    settings = {f"--{name.replace('_', '-')}": [str(value)] for name, value in given.items()}
    launch = Launch(model, revision, settings, arguments)
    if prepare_only is None:
        launch.start(cache_dir, partial(click.echo, err=True))
    else:
        click.echo(launch.prepare(prepare_only))
