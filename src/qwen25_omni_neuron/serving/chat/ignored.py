"""Finds the request fields that this server accepts but ignores, and builds the warning about them."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

MAX_NAMED = 10
_NOTHING: tuple[Any, ...] = (None, False, "", [], {}, "auto", "default")  # values that ask for nothing


def ignored_fields(fields: Mapping[str, Any], place: str = "", used: Container[str] = ()) -> list[str]:
    """Returns the paths of the fields that ask for something and are not `used`."""
    names = [name for name, value in fields.items() if name not in used and value not in _NOTHING]
    return [f"{place}.{name[:100]}".removeprefix(".") for name in names]


def ignored_warnings(paths: Sequence[str]) -> list[str]:
    """Returns one warning that names these fields, or none."""
    if not paths:
        return []
    more = f" and {len(paths) - MAX_NAMED:,} more" if len(paths) > MAX_NAMED else ""
    return [f"This server ignored {', '.join(paths[:MAX_NAMED])}{more}."]


def warnings_field(warnings: Sequence[str]) -> dict[str, list[str]]:
    """Returns the `warnings` field that we add to OpenAI's objects, or {} if there are no warnings."""
    return {"warnings": list(warnings)} if warnings else {}
