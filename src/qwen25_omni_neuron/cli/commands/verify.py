"""`qwen25-omni verify`."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import json_flag, load_flags, take_load_options
from qwen25_omni_neuron.errors import EngineError, InputError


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
    """Compare each component in the folder COMPILED with transformers."""
    from qwen25_omni_neuron.cli.paths import check_writable
    from qwen25_omni_neuron.diagnostics.verify import verify_model
    from qwen25_omni_neuron.engine.model import Model
    from qwen25_omni_neuron.progress import Progress

    check_writable(path)
    progress = Progress()
    with closing(Model(compiled, progress, **take_load_options(options))) as model:
        report = verify_model(model, progress)
    click.echo(json.dumps(report.as_json()) if as_json else report)
    try:
        path.write_text(json.dumps(report.as_json(), indent=1) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.", code="cannot_write") from error
    if report.first_failure:
        raise EngineError(
            f"The first component that differs from transformers is {report.first_failure}. "
            f"Attach {path} to a bug ticket.",
            code="verification_failed",
        )
    progress.say(f"Every compiled component matches transformers. The report is in {path}.")
