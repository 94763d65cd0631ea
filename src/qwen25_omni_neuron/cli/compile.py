"""`qwen25-omni compile`."""

from typing import Any

import click

from qwen25_omni_neuron.cli.flags import settings_flags


@click.command("compile")
@click.argument("model")
@click.argument("out")
@click.option("--backend", type=click.Choice(["cpu"]))
@settings_flags
def compile_command(model: str, out: str, **options: Any) -> None:
    """Compile MODEL, a checkpoint folder or a hub name, into the folder OUT."""
    from qwen25_omni_neuron import compile_model

    click.echo(compile_model(model, out, **options))
