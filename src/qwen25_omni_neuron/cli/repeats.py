"""Refuses a command line that gives one setting two values, of which click would keep only the last."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import click

_TAKES_PAIRS = re.compile(r"[A-Z]+=")  # the start of a metavar such as KIND=SIZES
_BETWEEN_PAIRS = re.compile(r",(?=[\w-]+=)")


class RepeatRefusingGroup(click.Group):
    """A group that checks the flags of whichever command is run."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            _refuse_repeats(click.Context(command, ctx, name, resilient_parsing=True), rest)
        return name, command, rest


def _refuse_repeats(context: click.Context, arguments: list[str]) -> None:
    first: dict[str, Any] = {}
    for setting, value in _settings(context, arguments):
        if first.setdefault(setting, value) != value:
            # The values are not shown, since one may be a key.
            message = f"{setting} is given more than once, with different values, but takes only one."
            raise click.UsageError(f"{message} Keep the one that you want.", context)


def _settings(context: click.Context, arguments: list[str]) -> Iterator[tuple[str, Any]]:
    """Yields (setting, value) for each flag given. Of repeatable flags, only KEY=VALUE pairs count."""
    options = [each for each in context.command.params if isinstance(each, click.Option)]
    collecting = list(map(copy.copy, options))
    for each in collecting:
        each.multiple = True
    given, _, _ = click.Command(None, params=[*collecting]).make_parser(context).parse_args([*arguments])
    for option in options:
        flag = "/".join([max(option.opts, key=len), *option.secondary_opts])
        for value in given.get(str(option.name), ()):
            if not option.multiple:
                yield flag, value
            elif _TAKES_PAIRS.match(option.metavar or ""):
                for key, _, text in (pair.partition("=") for pair in _BETWEEN_PAIRS.split(value)):
                    yield f"{flag} {key.replace('-', '_')}", text
