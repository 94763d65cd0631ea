"""Prepares a JSON schema for llguidance. Whatever a narrowed schema allows, the original allows too."""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from qwen25_omni_neuron.engine.json_options import Json

MAX_PROPERTIES = 500  # of one object. The time to compile grows with the square.
# llguidance follows references by recursion, and a long chain overflows the stack, which ends the process.
MAX_REFERENCE_DEPTH = 800
LARGEST_EXACT = 2**53  # llguidance reads every number as a float

TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_EMPTY_KEYWORDS = {"type", "title", "description", "$schema"}
_OBJECT_KEYWORDS = {"properties", "required", "patternProperties", "minProperties"}
_UNNAMED_CONTROL = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")  # JSON can write it only with \u


class UnsupportedSchemaError(ValueError):
    """Says what in a schema cannot be enforced."""


def narrowed(schema: Json) -> Json:
    """Returns a copy in which objects take only the keys that they list, so a weak model cannot add more.

    Refuses what llguidance would accept but get wrong.
    """
    if _reference_depth(schema) > MAX_REFERENCE_DEPTH:
        raise UnsupportedSchemaError("it has too many different $ref targets")
    schema = deepcopy(schema)
    parts = list(parts_of(schema))
    # Where schemas are merged, one part's keys are additional to another's.
    merges = any(map(_merges_objects, parts))
    for part in parts:
        if part.get("uniqueItems") is False:
            del part["uniqueItems"]
        _narrow_numbers(part)
        properties, required = _member(part, "properties", dict), _member(part, "required", list)
        if max(len(properties), len(required)) > MAX_PROPERTIES:
            raise UnsupportedSchemaError(f"an object has more than {MAX_PROPERTIES} properties")
        if _number(part.get("minProperties")) > max(1, len(required)):  # one key could be written twice
            raise UnsupportedSchemaError("minProperties above 1 is not supported")
        lists_its_keys = properties and all(isinstance(key, str) and key in properties for key in required)
        if lists_its_keys and not merges:
            part.setdefault("additionalProperties", False)
    return schema


def description_warnings(response_format: Json | None) -> list[str]:
    """Warns if a format has descriptions, which are meant for a model that is shown the schema."""
    described = (response_format or {}).get("json_schema", {})
    if not any(part.get("description") for part in (described, *parts_of(described.get("schema")))):
        return []
    return ["The model is not shown the descriptions in response_format. Move what they say into the prompt."]


def json_rule(schema: Json, settings: Json) -> str:
    """Returns a schema in llguidance's Lark. Its strings take any \\u escape, or else none."""
    escapes: Json = {"json_allow_general_unicode_escapes": True}
    # Under a pattern llguidance takes \u only for control characters, so \u00e3 would be forced into one.
    has_pattern = any(part.keys() & {"pattern", "patternProperties"} for part in parts_of(schema))
    if has_pattern and not any(_UNNAMED_CONTROL.search(str(each)) for each in _leaves(schema)):
        escapes = {"json_allowed_escapes": 'nrbtf\\"'}
    return "%json " + json.dumps({**schema, "x-guidance": settings | escapes})


def as_arguments(parameters: Json) -> Json:
    """Returns the schema of a function's arguments, which are an object. With none listed, it is empty."""
    said = {key for key, value in parameters.items() if value or key == "additionalProperties"}
    if not parameters or (parameters.get("properties") == {} and said <= _EMPTY_KEYWORDS):
        return {"type": "object", "additionalProperties": False}
    return {**parameters, "type": "object"}


def outline(parameters: Json) -> Json:
    """Returns only the arguments' names, their plain types and which are required. That always compiles."""
    listed = _member(parameters, "properties", dict)
    if not 0 < len(listed) <= MAX_PROPERTIES:
        return {"type": "object"}
    required = [key for key in _member(parameters, "required", list) if isinstance(key, str)]
    return {
        "type": "object",
        "properties": {
            name: {"type": each["type"]} if isinstance(each, dict) and each.get("type") in TYPES else {}
            for name, each in listed.items()
        },
        "required": [name for name in listed if name in required],
        "additionalProperties": False,
    }


def parts_of(schema: Any) -> Iterator[Json]:
    """Yields a schema and each schema inside it."""
    if isinstance(schema, list):
        for each in schema:
            yield from parts_of(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword in schema:
            if keyword in _NAMED_SCHEMAS:
                yield from parts_of(list(_member(schema, keyword, dict).values()))
            elif keyword in _SCHEMAS:
                yield from parts_of(schema[keyword])


def _merges_objects(part: Json) -> bool:
    applied = len(part.keys() & {"anyOf", "allOf", "$ref", "enum", "const"})
    beside_others = applied + bool(part.keys() & _OBJECT_KEYWORDS) > 1
    return beside_others or "oneOf" in part or len(_member(part, "allOf", list)) > 1


def _narrow_numbers(part: Json) -> None:
    for keyword, side in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        if side * _number(part.get(keyword)) > LARGEST_EXACT:
            part[keyword] = side * LARGEST_EXACT
    for keyword in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "const", "enum"):
        if keyword in part and any(abs(_number(each)) > LARGEST_EXACT for each in _leaves(part[keyword])):
            raise UnsupportedSchemaError(f"{keyword} has a number beyond 2**53")


def _reference_depth(schema: Json) -> int:
    """Bounds the recursion: each target is followed once, from no deeper than its deepest reference."""
    deepest: dict[tuple[int, str], int] = {}
    todo: list[tuple[Any, int, int]] = [(schema, 1, 0)]
    while todo:
        value, depth, base = todo.pop()
        if isinstance(value, dict):
            if any(isinstance(value.get(key), str) for key in ("$id", "id")):
                base = id(value)  # the references below it are relative to it
            if isinstance(target := value.get("$ref"), str):
                deepest[base, target] = max(depth, deepest.get((base, target), 0))
            value = list(value.values())
        if isinstance(value, list):
            todo += [(each, depth + 1, base) for each in value]
    return sum(deepest.values())


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


def _member(part: Json, keyword: str, kind: type) -> Any:
    """A keyword's value, or an empty one if it is of the wrong kind. llguidance reports that."""
    return value if isinstance(value := part.get(keyword), kind) else kind()


def _number(value: Any) -> float:
    return value if isinstance(value, int | float) else 0
