"""The terminal conversation of `qwen25-omni chat`."""

import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from qwen25_omni_neuron.api.omni import Omni
from qwen25_omni_neuron.cli.output import with_flags
from qwen25_omni_neuron.cli.playback import WavWriter, show
from qwen25_omni_neuron.engine.outputs import ToolCall
from qwen25_omni_neuron.errors import CompiledModelError, InputError

HELP = """\
/image FILE, /audio FILE, /video FILE   attach to your next message
/send                                   send the attachments with no text
/reset                                  start a new conversation
/quit                                   leave, as Ctrl-D does. Ctrl-C stops a reply."""


class ChatSession:
    """Reads the user's lines, shows each reply, and keeps the history and the attached files."""

    def __init__(self, omni: Omni, system: str | None, wav: WavWriter | None, **options: Any) -> None:
        self._omni, self._wav, self._options = omni, wav, options
        self._opening: list[Any] = [] if system is None else [{"role": "system", "content": system}]
        self._history = self._opening
        self._attached: list[dict[str, Any]] = []
        self._unanswered: list[ToolCall] = []  # the user types each one's result

    def run(self) -> None:
        """Converses until the user leaves. A turn that fails or is interrupted is left out of the history."""
        click.echo(HELP, err=True)
        while (line := _read_line()) != "/quit":
            try:
                self._handle(line)
            except KeyboardInterrupt:
                click.echo("\nStopped. That turn is forgotten.", err=True)
            except (InputError, CompiledModelError) as error:
                if error.code in ("invalid_option", "unknown_voice"):  # no later turn would fare better
                    raise
                click.echo(f"Error: {with_flags(error)} Nothing was added to the conversation.", err=True)
            if self._unanswered:
                click.echo(f"Type the result of {self._unanswered[0].name}.", err=True)

    def _handle(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if command in ("/image", "/audio", "/video"):
            self._attach(command[1:], Path(argument.strip().strip("'\"")).expanduser())
        elif command == "/reset":
            self._history, self._attached, self._unanswered = self._opening, [], []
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
        content, self._attached = self._attached + text, []
        if not self._unanswered:
            return self._reply([*self._history, {"role": "user", "content": content}], self._options)
        call, *later = self._unanswered
        answered = [*self._history, {"role": "tool", "tool_call_id": call.id, "content": content}]
        if later:
            self._history, self._unanswered = answered, later
        else:  # reset tool_choice, or a forced tool would be called for ever
            self._reply(answered, self._options | {"tool_choice": "auto"})

    def _reply(self, asked: list[Any], options: dict[str, Any]) -> None:
        piped = self._wav is not None and self._wav.piped
        with self._omni.stream(asked, exact_speech=not piped, **options) as events:
            reply = show(events, sys.stderr if piped else sys.stdout, self._wav)
        self._unanswered = reply.tool_calls if reply.finish_reason == "tool_calls" else []
        self._history = [*asked, {"role": "assistant", "content": reply.text, "tool_calls": self._unanswered}]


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
