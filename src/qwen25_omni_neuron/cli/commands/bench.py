"""`qwen25-omni bench`."""

import json
from functools import partial
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import json_flag, load_flags, take_load_options


@click.command()
@click.argument("compiled")
@click.option("--against", type=click.Choice(["transformers"]), help="Time it too, on this machine's CPU.")
@click.option("--only", metavar="A,B", help="Of request, speech, decode and batch.  [default: all]")
@click.option("--speech-seconds", type=float, default=9.12, show_default=True, help="The speech's length.")
@click.option(
    "--evaluations",
    type=int,
    metavar="N",
    help="In the speech section, time only N DiT evaluations and scale them. It gives no SNR.",
)
@load_flags
@json_flag
def bench(compiled: str, against: str | None, only: str | None, as_json: bool, **options: Any) -> None:
    """Time the model in the folder COMPILED. Loading and warming up are not counted."""
    from qwen25_omni_neuron.diagnostics.bench import Plan, bench_model
    from qwen25_omni_neuron.engine.model import Model
    from qwen25_omni_neuron.progress import Progress

    progress = Progress()
    open_model = partial(Model, compiled, progress, **take_load_options(options))
    sections = None if only is None else tuple(name.strip() for name in only.split(","))
    plan = Plan(only=sections, against_transformers=against is not None, **options)
    report = bench_model(open_model, plan, progress)
    click.echo(json.dumps(report.as_json()) if as_json else report)
