"""`qwen25-omni vllm`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import max_model_len_flag, revision_flag, tp_flag
from qwen25_omni_neuron.cli.output import flag_of, print_warnings
from qwen25_omni_neuron.serving.exposure import is_loopback, require_loopback
from qwen25_omni_neuron.vllm_plugin.flags import Flags, combine

_COUNT = click.IntRange(min=1)
_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- VLLM_FLAGS]")
@revision_flag
@click.option(
    "--prepare-only", type=_FOLDER, help="Write vLLM's model folder here, and only print its command."
)
@click.option(
    "--cache-dir",
    type=_FOLDER,
    help="Keep vLLM's model folders and compiled files here.  [default: ~/.cache/qwen25-omni-neuron/vllm]",
)
@tp_flag(type=_COUNT, default=4, help="Split the model over this many cores.")
@max_model_len_flag(type=_COUNT)
@click.option("--max-num-seqs", type=_COUNT, default=4, help="The most requests that run at once.")
@click.option(
    "--dtype", type=click.Choice(["float32", "bfloat16"]), default="bfloat16", help="Precision of the model."
)
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="The port to listen on.")
@click.option("--allow-anonymous", is_flag=True, help="Serve other machines even if there is no key.")
def vllm(
    model: str, prepare_only: Path | None, cache_dir: Path | None, allow_anonymous: bool, **options: Any
) -> None:
    """Serve text alone through vllm-neuron. It needs Neuron SDK 2.31.

    MODEL is a checkpoint folder or a hub name. Flags after `--` go to vLLM, and win over ours.
    For images, audio, video or speech, use `serve`.
    """
    from qwen25_omni_neuron.vllm_plugin.launch import VllmCommand

    revision, arguments = options.pop("revision"), options.pop("arguments")
    settings = {flag_of(name): [str(value)] for name, value in options.items() if value is not None}
    if not allow_anonymous:
        _check_access(combine(settings, arguments))
    launch = VllmCommand(model, revision, settings, arguments)
    if prepare_only is None:
        launch.start(cache_dir, partial(click.echo, err=True))
    else:
        click.echo(launch.prepare(prepare_only))


def _check_access(flags: Flags) -> None:
    """Refuses a host beyond loopback if vLLM has no key, and says what a key leaves open."""
    host = "".join(flags["--host"])
    if not any(flags.get("--api-key") or [os.environ.get("VLLM_API_KEY")]):
        require_loopback(host, "Set VLLM_API_KEY, or give --api-key after `--`")
    elif not is_loopback(host):
        print_warnings(
            ["vLLM's key guards only /v1, and not /invocations. Put a proxy in front that passes only /v1."]
        )
