"""The values of flags that take JSON, inline or from a file."""

import json
from pathlib import Path
from typing import Any

import click

from qwen25_omni_neuron.validation import brief

MAX_BYTES = 2**24


class JsonValue(click.ParamType):
    """A flag's value: inline JSON if it begins with a bracket, and otherwise the path of a JSON file."""

    name = "json"
    hint = "Give JSON, or a file of it."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Returns the parsed JSON. The engine checks what it says."""
        is_inline = value.lstrip().startswith(("{", "["))
        try:
            return json.loads(value if is_inline else _read(Path(value).expanduser()))
        except OSError as error:
            self.fail(f"Cannot read {brief(value)} ({error.strerror}). {self.hint}", param, ctx)
        except (ValueError, RecursionError) as error:
            cure = "Put it in single quotes, or in a file" if is_inline else "Correct it there"
            self.fail(f"{brief(value)} is not valid JSON ({error}). {cure}.", param, ctx)


class ResponseFormat(JsonValue):
    """OpenAI's `response_format`, the name of its type, or a bare schema."""

    hint = "Give json_object, or a JSON schema inline or as a file."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Returns the value as a `response_format`. An object with any other `type` is a bare schema."""
        if value in ("text", "json_object"):
            return {"type": value}
        given = super().convert(value, param, ctx)
        if isinstance(given, dict) and given.get("type") not in ("text", "json_object", "json_schema"):
            return {"type": "json_schema", "json_schema": {"name": "reply", "schema": given}}
        return given


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise click.BadParameter(f"{path} is larger than {MAX_BYTES >> 20} MiB. Give a smaller file.")
    return data
