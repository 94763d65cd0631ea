"""Progress on standard error: a bar on a terminal, plain lines in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tqdm import tqdm

Advance = Callable[[], object]
SECONDS_BETWEEN_LINES = 15
log = logging.getLogger("qwen25_omni_neuron")  # once it has a handler, as in a server, progress goes there


def ignore() -> None:
    """An `Advance` for work that nobody watches."""


@dataclass(frozen=True)
class Progress:
    """Tells the user what is happening, unless it is turned off."""

    enabled: bool = True

    def say(self, message: str) -> None:
        """Prints a line without breaking a bar that is being drawn."""
        if self.enabled and log.handlers:
            log.info("%s", message)
        elif self.enabled:
            tqdm.write(message, file=sys.stderr)

    def warn(self, message: str) -> None:
        """Prints a warning, even where progress is off."""
        if log.handlers:
            log.warning("%s", message)
        else:
            tqdm.write(f"Warning: {message}", file=sys.stderr)

    @contextmanager
    def task(self, label: str, total: int, unit: str) -> Iterator[Advance]:
        """Yields a function to call once for each of the `total` units. Name the `unit` in the plural."""
        if not self.enabled:
            yield ignore
        elif sys.stderr.isatty() and not log.handlers:
            with tqdm(desc=label, total=total, unit=f" {unit}", file=sys.stderr) as bar:
                yield bar.update
        else:
            self.say(f"{label} ({total} {unit.removesuffix('s') if total == 1 else unit}) ...")
            started = last_line = time.monotonic()
            done = 0

            def advance() -> None:
                nonlocal done, last_line
                done += 1
                if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                    self.say(f"{label}: {done} of {total} {unit}")
                    last_line = time.monotonic()

            yield advance
            self.say(f"{label}: done in {time.monotonic() - started:.1f} s")
