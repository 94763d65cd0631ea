"""The entry point. Commands import the engine only when they run, so that `--help` answers at once."""

import os
import sys
from importlib import import_module
from pkgutil import iter_modules

import click

from qwen25_omni_neuron import __version__
from qwen25_omni_neuron.cli import commands
from qwen25_omni_neuron.cli.output import with_flags
from qwen25_omni_neuron.cli.repeats import RepeatRefusingGroup
from qwen25_omni_neuron.errors import OmniError

INTERRUPTED = 130


@click.group(cls=RepeatRefusingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="qwen25-omni")
def cli() -> None:
    """Compile Qwen2.5-Omni for AWS Trainium, or for a GPU or the CPU, and run it."""


for _module in iter_modules(commands.__path__):
    cli.add_command(getattr(import_module(f"{commands.__name__}.{_module.name}"), _module.name))


def main(arguments: list[str] | None = None) -> None:
    """Runs a command and exits with its status. An error becomes one message on standard error."""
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
        click.echo(f"Error: {_describe(error)}", err=True)
        status = getattr(error, "exit_code", 1)
    sys.exit(status or 0)


def _describe(error: Exception) -> str:
    if not isinstance(error, OmniError):
        return f"{error!r}. Set QWEN25_OMNI_DEBUG=1 for the traceback."
    flags = [each for command in cli.commands.values() for each in command.params if each.opts[0][0] == "-"]
    error.respell({str(flag.name): max(flag.opts, key=len) for flag in flags})
    return with_flags(error)
