"""`qwen25-omni serve`."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import Command, load_flags, service_flags, take_load_options
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.serving.config import ServerConfig

POSITIVE = click.IntRange(min=1)
SECONDS = click.FloatRange(min=0, min_open=True)


def _setting(flag: str, kind: Any, meaning: str) -> Callable[[Command], Command]:
    default = getattr(ServerConfig, flag.removeprefix("--").replace("-", "_"))
    return click.option(flag, type=kind, default=default, show_default=True, help=meaning)


def _replicas(_context: click.Context, _flag: click.Parameter, value: str | None) -> int | str | None:
    if value is None or value == "auto":
        return value
    if not value.isdecimal() or int(value) < 1:
        raise click.BadParameter("write auto, or 1 or more")
    return int(value)


@click.command()
@click.argument("compiled")
@_setting("--host", str, "The address to listen on.")
@_setting("--port", click.IntRange(0, 65535), "0 picks a free one.")
@click.option(
    "--api-key", envvar="QWEN25_OMNI_API_KEY", show_envvar=True, help="The key that clients must send."
)
@click.option(
    "--allow-folder",
    "allowed_folders",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="Let requests name files in this folder. Repeatable.",
)
@service_flags
@_setting("--max-body-mib", POSITIVE, "A larger request gets 413.")
@_setting("--max-queue", click.IntRange(min=0), "With more requests waiting, the next gets 429.")
@_setting("--max-wait-seconds", SECONDS, "A request that waits longer gets 429.")
@_setting("--max-voices", POSITIVE, "Spoken replies at once.  [default: max_num_seqs]")
@_setting("--decode-workers", POSITIVE, "Requests whose media is decoded at once.")
@_setting("--decode-seconds", SECONDS, "For the media of one request.")
@_setting("--decode-mib", POSITIVE, "Memory for the media of one request.")
@_setting("--stall-seconds", SECONDS, "A client that stops reading for this long is dropped.")
@_setting("--drain-seconds", SECONDS, "For running replies, after SIGTERM.")
@_setting("--hang-seconds", SECONDS, "A longer graph call counts as a hung engine.")
@click.option(
    "--replicas",
    metavar="N|auto",
    callback=_replicas,
    help="Engines to run on Ray Serve. auto fills the chips.",
)
@click.option("--ray-address", metavar="ADDRESS", help="Join this Ray cluster.  [default: start a local Ray]")
@load_flags
def serve(replicas: int | str | None, ray_address: str | None, **options: Any) -> None:
    """Serve the model in the folder COMPILED with OpenAI's API, and a page to talk to it."""
    load_options = take_load_options(options)
    config = ServerConfig(load_options=load_options, **options)
    if replicas is None and ray_address is None:
        from qwen25_omni_neuron.serving.server import serve

        serve(config)
        return
    if find_spec("ray") is None:
        raise InputError(
            "Replicas need Ray. Run `pip install '.[ray]'` in this package's checkout.", code="invalid_option"
        )
    from qwen25_omni_neuron.serving.replicas.launch import serve_replicas

    serve_replicas(config, replicas or 1, ray_address)
