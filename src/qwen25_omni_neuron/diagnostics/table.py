"""Lays out the tables that the reports print."""

from collections.abc import Callable, Sequence


def table(rows: Sequence[Sequence[str]], align: Callable[[str, int], str] = str.ljust) -> str:
    """Pads each column to its widest cell. The first is aligned left, and the others by `align`."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(align, row[1:], widths)]).rstrip() for row in rows)
