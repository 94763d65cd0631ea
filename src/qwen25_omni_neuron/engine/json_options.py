"""Checks `response_format`, `tools` and `tool_choice`, and gives each one spelling, in OpenAI's shape."""

import json
import re
from collections.abc import Mapping
from typing import Any

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.validation import brief

Json = dict[str, Any]

MAX_TOOLS = 128
MAX_VALUES, MAX_CHARACTERS, MAX_DEPTH = 20_000, 1_000_000, 64  # of one option's JSON
TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")  # MCP's names go beyond OpenAI's
MODES = ("auto", "none", "required")
_EXAMPLES = {
    "response_format": '{"type": "json_schema", "json_schema": {"schema": Model.model_json_schema()}}',
    "tools": '[{"type": "function", "function": {"name": ..., "parameters": Model.model_json_schema()}}]',
}


def checked_response_format(value: Any) -> Json | None:
    """Returns the checked `response_format`, or None for plain text."""
    given = _plain_json("response_format", value)
    match given:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "json_object"}
        case {"type": "json_schema", "json_schema": {"schema": dict()} as described}:
            return {"type": "json_schema", "json_schema": described}
    raise refusal(
        "response_format",
        'must be {"type": "text"}, {"type": "json_object"} or '
        f'{{"type": "json_schema", "json_schema": {{"schema": {{...}}}}}}, not {brief(given)}.',
    )


def checked_tools(value: Any) -> list[Json] | None:
    """Returns the checked `tools`, or None for an empty list."""
    given = _plain_json("tools", value)
    if not isinstance(given, list):
        raise refusal("tools", f"must be a list, not {brief(given)}.")
    if len(given) > MAX_TOOLS:
        raise refusal("tools", f"takes up to {MAX_TOOLS} functions, not {len(given):,}. Give fewer.")
    functions: dict[str, Json] = {}
    for function in map(_checked_function, given):
        if functions.setdefault(function["name"], function) is not function:
            raise refusal("tools", f"has two functions named {function['name']}. Rename one.")
    return [{"type": "function", "function": function} for function in functions.values()] or None


def checked_tool_choice(value: Any) -> str | Json:
    """Returns one of `MODES`, or the object that names a tool."""
    match value:
        case str() if value in MODES:
            return value
        case (str() as name) | {"type": "function", "function": {"name": str() as name}}:
            return {"type": "function", "function": {"name": name}}
    raise refusal(
        "tool_choice",
        'must be auto, none, required or {"type": "function", "function": {"name": ...}}, '
        f"not {brief(value)}.",
    )


def callable_functions(tools: list[Json] | None, tool_choice: str | Json) -> list[Json]:
    """Returns the functions that a reply may call. Refuses a choice that none of them meets."""
    functions = [tool["function"] for tool in tools or ()]
    if tool_choice in ("auto", "none"):
        return functions if tool_choice == "auto" else []
    if not functions:
        raise refusal("tool_choice", f"is {brief(_name_in(tool_choice))}, which needs tools. Give some.")
    if tool_choice == "required":
        return functions
    if named := [each for each in functions if each["name"] == _name_in(tool_choice)]:
        return named
    raise refusal(
        "tool_choice",
        f"names {brief(_name_in(tool_choice))}, which is not among the tools. "
        f"Choose auto, none, required or one of {brief([each['name'] for each in functions])}.",
    )


def refusal(option: str, problem: str, code: str = "invalid_option") -> InputError:
    """Returns an error whose message begins with the option's name."""
    return InputError(f"{option} {problem}", code=code, option=option)


def _name_in(tool_choice: str | Json) -> str:
    return tool_choice if isinstance(tool_choice, str) else str(tool_choice["function"]["name"])


def _checked_function(tool: Any) -> Json:
    match tool:
        case {"type": "function", "function": {"name": name} as function}:
            pass
        case _:
            shape = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'
            raise refusal("tools", f"must each be {shape}, not {brief(tool)}.")
    if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
        problem = f"has a function named {brief(name)}. Use 1 to 128 letters, digits and marks from _-.:/"
        raise refusal("tools", f"{problem} instead.")
    checked: Json = {"name": name}
    for key, kind, noun in (
        ("description", str, "a string"),
        ("parameters", dict, "a JSON schema"),
        ("strict", bool, "true or false"),
    ):
        if (field := function.get(key)) is not None:
            if not isinstance(field, kind):
                raise refusal("tools", f"gives {name} the {key} {brief(field)}. That must be {noun}.")
            checked[key] = field
    return checked


def _plain_json(option: str, value: Any) -> Any:
    """Returns a copy made of JSON's own types, so that the caller cannot change a running request."""
    level, depth, values, characters = [value], 0, 1, 0
    while level:
        nested = [each for each in level if isinstance(each, Mapping | list | tuple)]
        depth, values = depth + bool(nested), values + sum(map(len, nested))
        characters += sum(len(each) for each in level if isinstance(each, str))
        if depth > MAX_DEPTH or values > MAX_VALUES or characters > MAX_CHARACTERS:
            raise refusal(
                option,
                f"is too large. It may have {MAX_VALUES:,} values and {MAX_CHARACTERS:,} characters, "
                f"nested {MAX_DEPTH} deep. Make it smaller.",
            )
        level = [item for each in nested for item in each]  # a mapping gives its keys
        level += [item for each in nested if isinstance(each, Mapping) for item in each.values()]
    try:
        return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False, default=_as_dict).encode())
    except (TypeError, ValueError) as error:
        raise refusal(
            option, f"must be plain JSON: {str(error)[:200]}. Write {_EXAMPLES[option]}."
        ) from error


def _as_dict(value: Any) -> Json:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {brief(value)}")
    return dict(value)
