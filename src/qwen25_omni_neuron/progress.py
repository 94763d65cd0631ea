"""Progress on standard error: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tqdm import tqdm

Advance = Callable[[], object]


def ignore() -> None:
    """An `Advance` for work that nobody watches."""


@dataclass(frozen=True)
class Progress:
    enabled: bool = True

    def say(self, message: str) -> None:
        if self.enabled:
            tqdm.write(message, file=sys.stderr)

    @contextmanager
    def task(self, label: str, total: int, unit: str) -> Iterator[Advance]:
        """Yields a function to call once for each of the `total` units."""
        if not self.enabled:
            yield ignore
        elif sys.stderr.isatty():
            with tqdm(desc=label, total=total, unit=f" {unit}", file=sys.stderr) as bar:
                yield bar.update
        else:
            self.say(f"{label} ({total} {unit}) ...")
            started = time.monotonic()
            yield ignore
            self.say(f"{label}: done in {time.monotonic() - started:.1f} s")
