"""`qwen25-omni compile`."""

from typing import Any

import click

from qwen25_omni_neuron.cli.flags import parsed_by, settings_flags


def _compiler_flags(values: tuple[str, ...]) -> dict[str, str]:
    """Returns each component's flags as one string. Unnamed flags go to components with none of their own."""
    from qwen25_omni_neuron.components.settings import COMPONENTS

    named: dict[str, list[str]] = {}
    shared = []
    for value in values:
        component, _, text = value.partition("=")
        if component.isalpha():
            named.setdefault(component, []).append(text)
        else:
            shared.append(value)
    lists = dict.fromkeys(COMPONENTS if shared else (), shared) | named
    return {component: " ".join(texts) for component, texts in lists.items()}


@click.command()
@click.argument("model")
@click.argument("out")
@click.option(
    "--backend",
    type=click.Choice(["neuron-native", "neuron", "cuda", "cpu"]),
    help="Run the model on Trainium with SDK 2.33 or later (neuron-native) or SDK 2.31 (neuron), on an "
    "NVIDIA GPU (cuda), or on the CPU.  [default: the installed SDK's on a Neuron machine, or else cuda if "
    "there is a GPU, or else cpu]",
)
@settings_flags
@click.option(
    "--compiler-flags",
    multiple=True,
    metavar="[COMPONENT=]FLAGS",
    callback=parsed_by(_compiler_flags, "write FLAGS or COMPONENT=FLAGS"),
    help="Give the Neuron compiler these flags, such as thinker=-O1. They win over ours. Repeatable.",
)
@click.option(
    "--weight-layout/--no-weight-layout",
    default=None,
    help="Let the Neuron compiler rearrange the language models' weights for decoding. Only the neuron "
    "back end does so.  [default: on]",
)
@click.option("--overwrite", is_flag=True, help="Replace a build made with another SDK or back end.")
def compile(model: str, out: str, **options: Any) -> None:
    """Compile MODEL into the folder OUT.

    MODEL is a checkpoint folder or a hub name. Run again, it keeps OUT's settings and builds only what is
    missing or stale.
    """
    from qwen25_omni_neuron import compile_model

    click.echo(compile_model(model, out, **options))
