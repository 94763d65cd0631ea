"""`qwen25-omni lower`."""

from typing import Any

import click

from qwen25_omni_neuron.cli.flags import json_flag, settings_flags
from qwen25_omni_neuron.cli.output import print_report


@click.command()
@click.argument("model")
@click.option(
    "--backend",
    type=click.Choice(["neuron-native", "neuron"]),
    help="The back end whose speed to project.  [default: neuron-native]",
)
@settings_flags
@json_flag
def lower(model: str, as_json: bool, **options: Any) -> None:
    """Check MODEL's Trainium graphs, and project their speed. It needs no weights and no device."""
    from qwen25_omni_neuron.diagnostics.lower.report import lower_model

    report = lower_model(model, **options)
    print_report(report, as_json)
    report.check()
