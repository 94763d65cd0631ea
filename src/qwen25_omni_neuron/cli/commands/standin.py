"""`qwen25-omni standin`."""

from pathlib import Path
from typing import Any

import click


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--like", metavar="MODEL", help="Take the sizes and the tokenizer of this folder or hub name.")
@click.option("--layers", type=int, help="Give each network at most this many layers.")
@click.option("--thinker", metavar="MODEL", help="Take the language model from this small chat model.")
@click.option("--seed", default=0, show_default=True, help="The seed of the random weights.")
def standin(folder: Path, **options: Any) -> None:
    """Write a checkpoint with random weights, for trying things out. It has the real one's layout."""
    from qwen25_omni_neuron.progress import Progress
    from qwen25_omni_neuron.standin import write_standin

    write_standin(folder, progress=Progress(), **options)
    noise = "what it makes of media, and its speech, are" if options["thinker"] else "its output is"
    click.echo(f"This is a stand-in with random weights: {noise} noise.", err=True)
    click.echo(folder)
