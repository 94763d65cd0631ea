"""Writes a grammar for a function's arguments in which keys come in any order.

llguidance fixes the order of a schema's keys. So objects, and whatever holds them, are written here in its
Lark, with one bit for each key that has been used. Every other value is left to llguidance.
"""

import hashlib
import json
from typing import Any
from urllib.parse import unquote

from qwen25_omni_neuron.engine.grammar.schemas import TYPES, UnsupportedSchemaError, json_rule, parts_of
from qwen25_omni_neuron.engine.json_options import Json

BITS = 64  # in the parameter of a rule. Optional keys beyond these can be written twice.
ITEM_SEPARATOR, KEY_SEPARATOR = ", ?", ": ?"
ONE_LINE = {"whitespace_flexible": False, "item_separator": ITEM_SEPARATOR, "key_separator": KEY_SEPARATOR}

_COMMA, _COLON = f"/{ITEM_SEPARATOR}/", f"/{KEY_SEPARATOR}/"
_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'  # with no \u, which could spell a listed key
_CHOICES = {"$ref", "anyOf", "oneOf", "allOf"}
_CONTAINERS = {
    *("properties", "required", "additionalProperties", "minProperties"),
    *("items", "minItems", "maxItems"),
}
_SCALARS = {
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_OTHERS = {"enum", "const", "patternProperties", "maxProperties", "prefixItems", "additionalItems"}
_ENFORCED = {"type"} | _CHOICES | _CONTAINERS | _SCALARS | _OTHERS


class AnyOrderRules:
    """The rules for a narrowed schema that llguidance accepts. The first is called `name`."""

    def __init__(self, name: str, schema: Json) -> None:
        self.lines: list[str] = []
        self.keeps_some_order = False  # an object had to be left to llguidance
        self._name, self._root, self._count = name, schema, 0
        self._targets: dict[str, str] = {}
        self._has_bases = any("$id" in part or "id" in part for part in list(parts_of(schema))[1:])
        self._todo: list[tuple[str, Any]] = [(name, schema)]  # recursion would overflow on a long chain
        while self._todo:
            rule, part = self._todo.pop()
            self.lines.append(f"{rule}: {self._value(part)}")

    def _new_name(self) -> str:
        self._count += 1
        return f"{self._name}_{self._count}"

    def _value(self, schema: Any) -> str:
        if schema is False:
            raise UnsupportedSchemaError("no value meets a part of it")
        schema = {} if schema is True else {key: schema[key] for key in schema if key in _ENFORCED}
        if not any(part.get(key) for part in parts_of(schema) for key in ("$ref", "properties", "required")):
            return self._left_to_llguidance(schema)
        if schema.keys().isdisjoint(_CHOICES | _OTHERS) and not isinstance(schema.get("items"), list):
            choices = self._by_type(schema)
        else:
            choices = self._choices(schema)
        if choices:
            return f"({' | '.join(choices)})"
        if any("$ref" in part for part in parts_of(schema)):
            raise UnsupportedSchemaError("a $ref is merged with other keywords")
        self.keeps_some_order = True
        return self._left_to_llguidance(schema)

    def _left_to_llguidance(self, schema: Json) -> str:
        """Adds a rule that llguidance builds from `schema`, and returns its name. Equal rules share one."""
        rule = json_rule(schema, {**ONE_LINE, "lenient": True})
        name = f"value_{hashlib.sha256(rule.encode()).hexdigest()[:16]}"
        self.lines.append(f"{name}: {rule}")
        return name

    def _choices(self, schema: Json) -> list[str]:
        """The alternatives of a `$ref` or an `anyOf`. It is empty where schemas would be merged."""
        typed = {"type": schema["type"]} if "type" in schema else {}
        match [(key, value) for key, value in schema.items() if key != "type"]:
            case [("$ref", pointer)]:
                parts = [self._resolved(pointer)]
            case [("anyOf" | "oneOf", parts)] | [("allOf", [_] as parts)]:
                pass
            case _:
                return []
        if not all(isinstance(part, dict) and part | typed == typed | part for part in parts):
            return []
        if "$ref" not in schema:
            return [self._value(part | typed) for part in parts]
        if (key := json.dumps(schema)) not in self._targets:
            self._targets[key] = self._new_name()
            self._todo.append((self._targets[key], parts[0] | typed))
        return [self._targets[key]]

    def _resolved(self, pointer: str) -> Any:
        base, *steps = unquote(pointer).split("/")
        if base != "#" or self._has_bases:
            raise UnsupportedSchemaError("a $ref is not a path from the root")
        target: Any = self._root
        try:
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):  # llguidance does not look at every part of a schema
            raise UnsupportedSchemaError("a $ref leads nowhere") from None
        return target

    def _by_type(self, schema: Json) -> list[str]:
        types = [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type", TYPES)
        choices = [self._object(schema)] if "object" in types else []
        choices += [self._array(schema)] if "array" in types else []
        if scalars := [each for each in types if each not in ("object", "array")]:
            rules = {key: value for key, value in schema.items() if key in _SCALARS}
            choices.append(self._left_to_llguidance({"type": scalars, **rules}))
        return choices

    def _array(self, schema: Json) -> str:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._new_name()
        self.lines.append(f"{item}: {self._value(schema.get('items', True))}")
        counts = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
        more = "" if most == 1 else f"({_COMMA} {item}){{{counts}}}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Json) -> str:
        listed, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        required = list(dict.fromkeys(schema.get("required", ())))
        if len(required) > BITS:
            raise UnsupportedSchemaError(f"an object has more than {BITS} required properties")
        keys = required + [key for key in listed if key not in required and listed[key] is not False]
        pairs = [f"{_literal(key)} {_COLON} {self._value(listed.get(key, others))}" for key in keys]
        if others is not False:
            pairs.append(f"{self._other_key([*listed, *required])} {_COLON} {self._value(others)}")
        if not pairs:
            return '"{" "}"'

        pair, rest, counted = self._new_name(), self._new_name(), min(len(keys), BITS)
        steps = [
            f"{each} {rest}::set_bit({at}) %if bit_clear({at})" for at, each in enumerate(pairs[:counted])
        ]
        if repeatable := pairs[counted:]:
            steps.append(f"({' | '.join(repeatable)}) {rest}::_")
        may_end = f" %if is_ones([0:{len(required)}])" if required else ""
        may_go_on = "" if repeatable else f" %if not(is_ones([0:{counted}]))"
        self.lines.append(f"{pair}::_ : {' | '.join(steps)}")
        self.lines.append(f'{rest}::_ : "}}"{may_end} | {_COMMA} {pair}::_{may_go_on}')
        empty = "" if required or schema.get("minProperties") else ' | "}"'
        return f'"{{" ({pair}::0x0{empty})'

    def _other_key(self, taken: list[str]) -> str:
        if not taken:
            return self._left_to_llguidance({"type": "string"})
        name = self._new_name().upper()
        self.lines.append(f"{name}: {_KEY} & ~({' | '.join(map(_literal, taken))})")
        return name


def _literal(key: str) -> str:
    """A key in its JSON quotes, as a string of Lark's."""
    return json.dumps(json.dumps(key, ensure_ascii=False))
