"""The entry point. Commands import the engine only when they run, so that `--help` answers at once."""

import os
import sys

import click

from qwen25_omni_neuron import __version__
from qwen25_omni_neuron.cli.commands.bench import bench
from qwen25_omni_neuron.cli.commands.chat import chat
from qwen25_omni_neuron.cli.commands.compile import compile_command
from qwen25_omni_neuron.cli.commands.count import count
from qwen25_omni_neuron.cli.commands.doctor import doctor
from qwen25_omni_neuron.cli.commands.encode import encode
from qwen25_omni_neuron.cli.commands.lower import lower
from qwen25_omni_neuron.cli.commands.run import run
from qwen25_omni_neuron.cli.commands.run_batch import run_batch
from qwen25_omni_neuron.cli.commands.serve import serve
from qwen25_omni_neuron.cli.commands.standin import standin
from qwen25_omni_neuron.cli.commands.verify import verify
from qwen25_omni_neuron.cli.commands.vllm import vllm
from qwen25_omni_neuron.errors import OmniError

INTERRUPTED = 130


@click.group(
    commands=[
        bench,
        chat,
        compile_command,
        count,
        doctor,
        encode,
        lower,
        run,
        run_batch,
        serve,
        standin,
        verify,
        vllm,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="qwen25-omni")
def cli() -> None:
    """Compile Qwen2.5-Omni for AWS Trainium and run it."""


def main(arguments: list[str] | None = None) -> None:
    try:
        status = cli.main(arguments, prog_name="qwen25-omni", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        status = error.exit_code
    except click.Abort:
        status = INTERRUPTED
    except Exception as error:
        if os.environ.get("QWEN25_OMNI_DEBUG"):
            raise
        known = isinstance(error, OmniError)
        click.echo(
            f"Error: {error}" if known else f"Error: {error!r}. Set QWEN25_OMNI_DEBUG=1 for the traceback.",
            err=True,
        )
        status = getattr(error, "exit_code", 1)
    sys.exit(status or 0)
