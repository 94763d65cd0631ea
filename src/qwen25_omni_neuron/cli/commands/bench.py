"""`qwen25-omni bench`."""

from functools import partial
from typing import Any

import click

from qwen25_omni_neuron.cli.flags import json_flag, load_flags, request_flag, take_load_options
from qwen25_omni_neuron.cli.output import print_report


@click.command()
@click.argument("compiled")
@click.option(
    "--against",
    type=click.Choice(["transformers"]),
    help="Also time transformers, on this CPU or on the build's GPU.",
)
@click.option(
    "--only",
    metavar="A,B",
    help="Run only these sections: request, turn, speech, vocoder, decode, batch, reply, host, buckets, "
    "voices. Without this flag, voices does not run, buckets runs only on Trainium or a GPU, reply only on a "
    "GPU with --against, and vocoder not on a GPU.",
)
@click.option("--speech-seconds", default=9.12, show_default=True, help="The length of the speech to time.")
@click.option(
    "--evaluations", type=int, help="Time only this many of the DiT's 36 evaluations, and scale up."
)
@click.option(
    "--voices", type=int, metavar="N", help="Play N streams at once, and report their starts and gaps."
)
@request_flag("speech_quality")
@load_flags
@json_flag
def bench(compiled: str, against: str | None, only: str | None, as_json: bool, **options: Any) -> None:
    """Time the model in the folder COMPILED. Loading and warming up are not counted."""
    from qwen25_omni_neuron.diagnostics.bench.plan import BenchPlan
    from qwen25_omni_neuron.diagnostics.bench.sections import bench_model
    from qwen25_omni_neuron.engine.model import Model
    from qwen25_omni_neuron.progress import Progress

    progress = Progress()
    open_model = partial(Model, compiled, progress, **take_load_options(options))
    sections = None if only is None else tuple(name.strip() for name in only.split(","))
    plan = BenchPlan(only=sections, against_transformers=against is not None, **options)
    print_report(bench_model(open_model, plan, progress), as_json)
