"""`qwen25-omni compile`."""

from typing import Any

import click

from qwen25_omni_neuron.cli.flags import settings_flags


def _compiler_flags(
    _context: click.Context, _flag: click.Parameter, values: tuple[str, ...]
) -> dict[str, str] | None:
    from qwen25_omni_neuron.components.settings import COMPONENTS

    flags: dict[str, str] = {}
    for value in values:
        component, _, text = value.partition("=")
        flags |= {component: text} if component.isalpha() else dict.fromkeys(COMPONENTS, value)
    return flags or None


@click.command("compile")
@click.argument("model")
@click.argument("out")
@click.option("--backend", type=click.Choice(["neuron", "cpu"]), help="[default: neuron on a Neuron machine]")
@settings_flags
@click.option(
    "--compiler-flags",
    multiple=True,
    metavar="[COMPONENT=]FLAGS",
    callback=_compiler_flags,
    help="For neuronx-cc, such as thinker=-O1. They replace our flags of the same name. Repeatable.",
)
@click.option(
    "--weight-layout/--no-weight-layout",
    default=None,
    help="Let neuronx-cc rearrange the Thinker's and the Talker's weights for decoding.  [default: on]",
)
@click.option("--revision", help="The hub commit, branch or tag to pin.")
@click.option("--overwrite", is_flag=True, help="Replace a build made with another SDK or back end.")
def compile_command(model: str, out: str, **options: Any) -> None:
    """Compile MODEL, a checkpoint folder or a hub name, into the folder OUT.

    Run again, it keeps OUT's settings and builds only what is missing or stale.
    """
    from qwen25_omni_neuron import compile_model

    click.echo(compile_model(model, out, **options))
