"""`qwen25-omni lower`."""

import json
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import json_flag, settings_flags
from qwen25_omni_neuron.errors import EngineError

DEFAULTS = {"backend": "neuron", "tensor_parallel_size": 4, "dtype": "bfloat16"}


@click.command()
@click.argument("model")
@click.option("--revision", help="A commit, branch or tag on the hub.")
@settings_flags
@json_flag
def lower(model: str, revision: str | None, as_json: bool, **options: Any) -> None:
    """Check the Trainium graphs of MODEL, and project their speed. It needs no weights and no device."""
    from qwen25_omni_neuron.checkpoint.source import open_checkpoint
    from qwen25_omni_neuron.compilation.memory import check_fits
    from qwen25_omni_neuron.components.settings import make_settings
    from qwen25_omni_neuron.diagnostics.lower.report import lowering_report
    from qwen25_omni_neuron.progress import Progress

    config = open_checkpoint(model, revision, weights=False).config
    given = {name: value for name, value in options.items() if value not in (None, "auto")}
    settings = make_settings(config, **{**DEFAULTS, **given})
    report = lowering_report(config, settings, Progress())
    click.echo(json.dumps(report.as_json()) if as_json else report)
    check_fits(config, settings)
    if report.violations:
        raise EngineError(
            f"{report.violations[0]} Fix the graph, or run its component on the host with --place.",
            code="graph_violation",
        )
