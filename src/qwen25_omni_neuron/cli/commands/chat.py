"""`qwen25-omni chat`."""

import sys
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from qwen25_omni_neuron.cli.flags import load_flags, request_flags, speech_options, take_load_options
from qwen25_omni_neuron.errors import CompiledModelError, InputError

if TYPE_CHECKING:
    from qwen25_omni_neuron import Omni
    from qwen25_omni_neuron.cli.speaker import Speaker

HELP = """\
/image FILE, /audio FILE, /video FILE   attach to your next message
/send                                   send the attachments with no text
/reset                                  start a new conversation
/quit                                   leave, as Ctrl-D does. Ctrl-C stops a reply."""


class Chat:
    def __init__(
        self,
        omni: "Omni",
        system: str | None,
        speaker: "Speaker | None",
        text: TextIO,
        options: dict[str, Any],
    ) -> None:
        self._omni, self._speaker, self._text, self._options = omni, speaker, text, options
        self._opening: list[dict[str, Any]] = (
            [] if system is None else [{"role": "system", "content": system}]
        )
        self._history = self._opening
        self._attached: list[dict[str, Any]] = []

    def handle(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if command in ("/image", "/audio", "/video"):
            self._attach(command[1:], Path(argument.strip().strip("'\"")).expanduser())
        elif command == "/reset":
            self._history, self._attached = self._opening, []
        elif command == "/send" and self._attached:
            self._send([])
        elif command[:1] == "/" and command[1:].isalpha():
            click.echo(HELP, err=True)
        elif line:
            self._send([{"type": "text", "text": line}])

    def _attach(self, kind: str, path: Path) -> None:
        if not path.is_file():
            raise InputError(
                f"There is no file {path}. Write /{kind} and then its path.", code="media_not_found"
            )
        self._attached.append({"type": kind, kind: path})
        click.echo(f"Attached {path.name}.", err=True)

    def _send(self, text: list[dict[str, Any]]) -> None:
        from qwen25_omni_neuron.cli.output import show

        content, self._attached = self._attached + text, []
        asked = [*self._history, {"role": "user", "content": content}]
        exact = not (self._speaker and self._speaker.piped)
        with self._omni.stream(asked, exact_speech=exact, **self._options) as events:
            reply = show(events, self._text, self._speaker)
        self._history = [*asked, {"role": "assistant", "content": reply.text}]


@click.command()
@click.argument("compiled")
@click.option("--system", help="A system prompt.")
@click.option(
    "--speak", metavar="OUT.wav", help="Speak the replies into this file, or with - stream them to a player."
)
@load_flags
@request_flags
def chat(compiled: str, system: str | None, speak: str | None, **options: Any) -> None:
    """Hold a conversation with the model in the folder COMPILED."""
    options |= speech_options(options["voice"], speak)

    from qwen25_omni_neuron import Omni
    from qwen25_omni_neuron.cli.speaker import Speaker

    with (
        Speaker(speak) if speak else nullcontext() as speaker,
        Omni.load(compiled, **take_load_options(options)) as omni,
    ):
        conversation = Chat(omni, system, speaker, sys.stderr if speak == "-" else sys.stdout, options)
        click.echo(HELP, err=True)
        while (line := _read_line()) != "/quit":
            try:
                conversation.handle(line)
            except KeyboardInterrupt:
                click.echo("\nStopped. That turn is forgotten.", err=True)
            except (InputError, CompiledModelError) as error:
                if error.code in ("invalid_option", "unknown_voice"):  # no later turn would fare better
                    raise
                click.echo(f"Error: {error} Nothing was added to the conversation.", err=True)


def _read_line() -> str:
    on_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if on_terminal:
        with suppress(ImportError):
            import_module("readline")  # gives `input` its history and editing
    elif sys.stdin.isatty():
        click.echo("> ", nl=False, err=True)
    try:
        return input("> " if on_terminal else "").strip()
    except EOFError:
        return "/quit"
