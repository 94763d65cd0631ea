"""`qwen25-omni verify`."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import json_flag, load_flags, take_load_options
from qwen25_omni_neuron.cli.output import check_writable, print_report


@click.command()
@click.argument("compiled")
@click.option(
    "--report",
    "path",
    metavar="FILE",
    type=click.Path(path_type=Path),
    default="verify-report.json",
    show_default=True,
    help="Where to write the report for a bug ticket.",
)
@load_flags
@json_flag
def verify(compiled: str, path: Path, as_json: bool, **options: Any) -> None:
    """Compare the model in the folder COMPILED with transformers."""
    from qwen25_omni_neuron.diagnostics.verify import verify_model
    from qwen25_omni_neuron.engine.model import Model
    from qwen25_omni_neuron.progress import Progress

    check_writable(path)
    progress = Progress()
    with closing(Model(compiled, progress, **take_load_options(options))) as model:
        report = verify_model(model, progress)
    print_report(report, as_json)
    report.save_and_check(path)
    progress.say(f"Every compiled component matches transformers. The report is in {path}.")
