"""`qwen25-omni doctor`."""

import click

from qwen25_omni_neuron.cli.flags import json_flag
from qwen25_omni_neuron.cli.output import print_report


@click.command()
@json_flag
def doctor(as_json: bool) -> None:
    """Check that this machine is ready for Trainium or a GPU. Exits with 1 if it finds a problem."""
    from qwen25_omni_neuron.diagnostics.doctor import examine

    report = examine()
    print_report(report, as_json)
    click.get_current_context().exit(1 if report.problems else 0)
