"""`qwen25-omni serve`."""

import copy
from importlib.util import find_spec
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import Decorator, load_flags, parsed_by, service_flags, take_load_options
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.serving.config import LOG_FORMATS, LOG_LEVELS, ServerConfig

POSITIVE = click.IntRange(min=1)
SECONDS = click.FloatRange(min=0, min_open=True)


def _setting(flag: str, kind: Any, meaning: str) -> Decorator:
    default = getattr(ServerConfig, flag.removeprefix("--").replace("-", "_"))
    return click.option(flag, type=kind, default=default, show_default=True, help=meaning)


def _replicas(value: str) -> int | str:
    if value != "auto" and int(value) < 1:
        raise ValueError(value)
    return value if value == "auto" else int(value)


def _with_variables(command: click.Command) -> click.Command:
    """Gives each parameter a QWEN25_OMNI_* environment variable. Repeatable values are comma-separated."""
    for each in command.params:
        each.envvar = "QWEN25_OMNI_" + each.opts[0].lstrip("-").replace("-", "_").upper()
        if isinstance(each, click.Option):
            each.show_envvar = True
        if each.multiple:
            each.type = copy.copy(each.type)
            vars(each.type)["split_envvar_value"] = lambda text: [
                *filter(None, map(str.strip, text.split(",")))
            ]
    return command


@_with_variables
@click.command()
@click.argument("compiled")
@_setting("--host", str, "The address to listen on.")
@_setting("--port", click.IntRange(0, 65535), "The port to listen on. 0 picks a free one.")
@click.option("--api-key", help="The key that clients must send. A --host beyond loopback needs one.")
@click.option("--allow-anonymous", is_flag=True, help="Serve other machines even if there is no key.")
@_setting(
    "--log-level",
    click.Choice(LOG_LEVELS, case_sensitive=False),
    "Log entries of this level and above. info has a line for each request.",
)
@_setting(
    "--log-format",
    click.Choice(LOG_FORMATS, case_sensitive=False),
    "Write each line of the log in this form.",
)
@click.option(
    "--allow-folder",
    "allowed_folders",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="Let requests name files in this folder. Repeatable.",
)
@service_flags
@_setting("--max-body-mib", POSITIVE, "Refuse a request that is larger than this, with status 413.")
@_setting("--max-queue", click.IntRange(min=0), "Let this many requests wait. More get status 429.")
@_setting("--max-wait-seconds", SECONDS, "Refuse a request that has waited this long, with status 429.")
@_setting("--max-voices", POSITIVE, "The most spoken replies at once.  [default: as many as can run]")
@_setting("--max-sessions", POSITIVE, "The most realtime sessions at once.")
@_setting("--idle-seconds", SECONDS, "End a realtime session in which nobody speaks or writes for this long.")
@_setting("--max-session-seconds", SECONDS, "End a realtime session that has lasted this long.")
@_setting("--turn-model", str, "Smart Turn, for semantic_vad: a name on the hub, a folder, or none.")
@_setting("--decode-workers", POSITIVE, "Decode the media of this many requests at once.")
@_setting("--decode-seconds", SECONDS, "The CPU time allowed for reading one request's media.")
@_setting("--decode-mib", POSITIVE, "The memory allowed for decoding one request's media.")
@_setting("--stall-seconds", SECONDS, "A client that stops reading for this long is dropped.")
@_setting("--drain-seconds", SECONDS, "After SIGTERM, give running replies and calls this long to finish.")
@_setting("--hang-seconds", SECONDS, "Treat the engine as hung if one model call takes this long.")
@click.option(
    "--replicas",
    metavar="N|auto",
    callback=parsed_by(_replicas, "write auto, or 1 or more"),
    help="Run this many copies of the model on Ray Serve. auto fills the chips or GPUs.",
)
@click.option("--ray-address", metavar="ADDRESS", help="Join this Ray cluster.  [default: start a local Ray]")
@load_flags
def serve(replicas: int | str | None, ray_address: str | None, **options: Any) -> None:
    """Serve the model in the folder COMPILED over HTTP. It offers OpenAI's API, and a page to talk to it.

    COMPILED can also come from QWEN25_OMNI_COMPILED, and each flag from its own variable. For a repeatable
    flag, put commas between the values.
    """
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
    if not ray_address:
        from qwen25_omni_neuron.serving.replicas import isolate_local_ray

        isolate_local_ray()
    from qwen25_omni_neuron.serving.replicas.launch import serve_replicas

    serve_replicas(config, replicas or 1, ray_address)
