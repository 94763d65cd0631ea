"""`qwen25-omni doctor`."""

import json

import click

from qwen25_omni_neuron.cli.flags import json_flag


@click.command()
@json_flag
def doctor(as_json: bool) -> None:
    """Check that this machine is ready for Trainium. Exits with 1 if it finds a problem."""
    from qwen25_omni_neuron.diagnostics.doctor import examine

    report = examine()
    click.echo(json.dumps(report.as_json()) if as_json else report)
    click.get_current_context().exit(1 if report.problems else 0)
