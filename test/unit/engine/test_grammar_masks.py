"""Which replies a grammar lets through. No model runs: a text is fed to the masks, token by token."""

import json
import random
from itertools import permutations, product
from typing import Literal

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from transformers import AutoTokenizer

from qwen25_omni_neuron.engine.grammar.any_order import BITS
from qwen25_omni_neuron.engine.grammar.compiler import GrammarCompiler
from qwen25_omni_neuron.engine.grammar.parser import ReplyParser
from qwen25_omni_neuron.engine.grammar.schemas import MAX_PROPERTIES
from qwen25_omni_neuron.engine.json_options import MAX_TOOLS
from qwen25_omni_neuron.engine.options import Options
from support.shared import real_checkpoint

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
WORDS = "name city date price total status owner email phone street country order invoice amount tax note"
NAMES = random.Random(0).sample(["_".join(each) for each in product(WORDS.split(), repeat=3)], 4000)


class Masks:
    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.compiler = GrammarCompiler(self.tokenizer, len(self.tokenizer), (self.tokenizer.eos_token_id,))

    def start(self, options):
        return ReplyParser(self.tokenizer.backend_tokenizer, self.compiler, Options(**options))

    def feed(self, text, options):
        """Returns the parser, and what was written before the first barred token, or None."""
        parser, tokens = self.start(options), [*self.tokenizer.encode(text), self.tokenizer.eos_token_id]
        for at, token in enumerate(tokens):
            if not parser.allowed()[token]:
                return parser, self.tokenizer.decode(tokens[:at])
            parser.add(token, is_last=False)
        return parser, None

    def takes(self, arguments, schema, **more):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return self.feed(call(text), calling(schema, **more))[1] is None


@pytest.fixture(scope="module")
def masks(standin):
    return Masks(standin)


@pytest.fixture(scope="module")
def qwens():
    return Masks(real_checkpoint("7b"))


def call(arguments, name="f0"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def calling(*schemas, **more):
    functions = [{"name": f"f{at}", "parameters": each, **more} for at, each in enumerate(schemas)]
    return {
        "tools": [{"type": "function", "function": each} for each in functions],
        "tool_choice": "required",
    }


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def having(properties, *required, **more):
    return {"type": "object", "properties": properties, "required": list(required), **more}


def in_each_place(text, schema):
    yield text, held_to(schema)
    yield call(text), calling(schema)
    yield call(text), calling(schema, strict=True)


@settings(max_examples=12)
@given(st.text(max_size=6) | st.just("São 🦆"), st.sampled_from([TEXT, {}, {**TEXT, "maxLength": 6}]))
def test_any_character_can_be_escaped(masks, city, rules):
    for text, options in in_each_place(json.dumps({"city": city}), having({"city": rules})):
        assert masks.feed(text, options)[1] is None


@pytest.mark.parametrize(
    ("value", "schema"),
    [
        ({"city": "São"}, having({"city": {**TEXT, "pattern": "^[^@]+$"}})),
        ({"São": 1}, {"type": "object", "patternProperties": {"^S": NUMBER}, "additionalProperties": False}),
        ({"city": "São"}, having({"city": {"enum": ["São"]}})),
    ],
)
def test_an_escape_that_cannot_be_finished_cannot_be_begun(masks, value, schema):
    for text, options in in_each_place(json.dumps(value), schema):
        assert "\\u" not in masks.feed(text, options)[1]
    assert masks.takes(value, schema)


def test_a_constant_keeps_its_control_character_beside_a_pattern(masks):
    schema = having({"a": {"const": "\x01"}, "b": {**TEXT, "pattern": "x"}}, "a")
    assert masks.feed(json.dumps({"a": "\x01"}), held_to(schema))[1] is None


def test_half_a_surrogate_pair_is_barred(masks):
    assert not masks.takes(r'{"city": "\ud83e"}', having({"city": TEXT}))


WEATHER = having({"unit": TEXT, "city": TEXT, "days": NUMBER}, "city")


def test_a_tool_that_is_not_strict_takes_its_arguments_in_any_order(masks):
    for pairs in permutations({"unit": "F", "city": "Paris", "days": 2}.items()):
        assert masks.takes(dict(pairs), WEATHER)
    assert not masks.takes({"city": "Paris", "unit": "F"}, WEATHER, strict=True)


@pytest.mark.parametrize(
    "arguments",
    [
        "{}",
        '{"unit": "F"}',
        '{"city": "a", "city": "b"}',
        '{"city": "a", "x": 1}',
        '{"days": "2", "city": "a"}',
    ],
)
def test_the_schema_holds_in_any_order(masks, arguments):
    assert not masks.takes(arguments, WEATHER)


class Stop(BaseModel):
    kind: Literal["stop"]
    days: int = 1
    city: str


class Trip(BaseModel):
    kind: Literal["trip"]
    note: str | None = None
    stops: list[Stop] = Field([], max_length=2)
    by_name: dict[str, Stop] = {}
    then: "Trip | Stop | None" = Field(None, description="What follows")


def test_nested_objects_take_any_order_too(masks):
    stop = {"city": "Oslo", "days": 2, "kind": "stop"}
    trip = {"then": stop, "by_name": {"a": stop}, "stops": [stop, stop], "note": None, "kind": "trip"}
    parser, barred = masks.feed(call(json.dumps({**trip, "then": trip})), calling(Trip.model_json_schema()))
    assert (barred, parser.warnings) == (None, [])
    assert not masks.takes({**trip, "stops": [stop] * 3}, Trip.model_json_schema())


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [having({"a": NUMBER}), having({"b": NUMBER})]},
        having({"a": NUMBER, "b": NUMBER}, anyOf=[{"required": ["a"]}, {"required": ["b"]}]),
        having({"a": NUMBER}, **{"$ref": "#/$defs/b", "$defs": {"b": having({"b": NUMBER})}}),
        having({"a": {"$ref": "#n"}, "b": NUMBER}, **{"$defs": {"n": {"$anchor": "n", **NUMBER}}}),
    ],
)
def test_an_order_that_must_be_kept_is_warned_of(masks, schema):
    parser, barred = masks.feed(call('{"a": 1, "b": 2}'), calling(schema))
    assert barred is None
    assert "had to follow the order" in parser.warnings[-1]
    assert not masks.takes({"a": "x"}, schema)


def test_a_broken_schema_takes_any_order(masks):
    assert masks.takes({"b": 1, "a": 2}, having({"a": {"$ref": "#/lost"}, "b": NUMBER}))


@pytest.mark.parametrize("count", [BITS - 1, BITS, BITS + 1])
def test_every_required_key_is_counted(masks, count):
    keys = [f"k{at}" for at in range(count)]
    schema = having(dict.fromkeys(keys, NUMBER), *keys)
    assert masks.takes(dict.fromkeys(keys, 1), schema)
    assert masks.takes(dict.fromkeys(keys[::-1], 1), schema) == (count <= BITS)
    assert not masks.takes(dict.fromkeys(keys[:-1], 1), schema)


def containers(inner):
    keys = st.sampled_from(["a", "ab", "é", '"', "🦆"])
    others = st.sampled_from([{}, {"additionalProperties": True}, {"additionalProperties": NUMBER}])
    objects = st.builds(
        lambda listed, required, more: having(listed, *list(listed)[:required], **more),
        st.dictionaries(keys, inner, min_size=1, max_size=3),
        st.integers(0, 3),
        others | st.just({"type": ["object", "null"]}),
    )
    sizes = st.sampled_from([{}, {"minItems": 1}, {"maxItems": 1}, {"minItems": 2, "maxItems": 3}])
    arrays = st.builds(lambda items, size: {"type": "array", "items": items, **size}, inner, sizes)
    return objects | arrays | st.lists(inner, min_size=1, max_size=3).map(lambda each: {"anyOf": each})


LEAVES = [NUMBER, {"type": "number"}, {**TEXT, "maxLength": 2}, {"enum": [1, "a"]}, {"type": "object"}, {}]
SCHEMAS = st.recursive(st.sampled_from([*LEAVES, {"$ref": "#"}]), containers, max_leaves=6).map(
    lambda schema: having({"x": schema, "y": NUMBER}, "y")
)


def backwards(value):
    if isinstance(value, dict):
        return {key: backwards(value[key]) for key in reversed(value)}
    return list(map(backwards, value)) if isinstance(value, list) else value


def test_whatever_the_masks_allow_validates_and_is_allowed_backwards(masks):
    marks = [token for mark in '{}[],:"1axy' for token in masks.tokenizer.encode(mark)]
    finished = []

    @settings(max_examples=40)
    @given(SCHEMAS, st.integers(0, 99))
    def walk(schema, seed):
        parser, rng = masks.start({**calling(schema), "parallel_tool_calls": False}), random.Random(seed)
        for step in range(200):
            allowed = parser.allowed()
            tokens = [token for token in marks if allowed[token]] or np.flatnonzero(allowed).tolist()
            parser.add(rng.choice(tokens), is_last=step == 199)
            if parser.finish_reason:
                break
        finished.append(parser.finish_reason == "tool_calls")
        if finished[-1]:
            jsonschema.validate(value := json.loads(parser.tool_calls[0].arguments), schema)
            assert masks.takes(backwards(value), schema)

    walk()
    assert sum(finished) > len(finished) / 2


def chain(links):
    targets = {str(at): having({"a": {"$ref": f"#/$defs/{at + 1}"}, "b": NUMBER}) for at in range(links)}
    return {"$defs": {**targets, str(links): NUMBER}, "$ref": "#/$defs/0"}


def nested(depth, leaf, wrap):
    return wrap(nested(depth - 1, leaf, wrap)) if depth else leaf


WIDE = dict.fromkeys(NAMES[:MAX_PROPERTIES], TEXT)
SOME = dict.fromkeys(NAMES[:MAX_PROPERTIES:200], "x")
AT_THE_LIMITS = {
    "optional": (having(WIDE), SOME),
    "open": (having(WIDE, additionalProperties=True), SOME | {"other": 1}),
    "nested": (having({"a": having(WIDE), "b": having(WIDE)}), {"a": SOME, "b": {}}),
    "enum": (having({"a": {"enum": [f"{a} {b}" for a in NAMES for b in "abcd"]}}), {"a": f"{NAMES[-1]} d"}),
    "references": (chain(150), {"a": {"a": {"b": 1}}}),
    "depth": (nested(29, NUMBER, lambda each: having({"a": each})), nested(29, 1, lambda each: {"a": each})),
}


@pytest.mark.parametrize("limit", AT_THE_LIMITS)
def test_the_limits_hold_with_qwens_tokenizer(qwens, limit):
    schema, value = AT_THE_LIMITS[limit]
    for text, options in [
        *in_each_place(json.dumps(value), schema),
        (json.dumps(value, indent=1), held_to(schema)),
    ]:
        parser, barred = qwens.feed(text, options)
        assert (barred, parser.warnings) == (None, [])


@pytest.mark.parametrize("strict", [False, True])
def test_the_most_tools_hold_with_qwens_tokenizer(qwens, strict):
    fields = [dict.fromkeys(NAMES[at : at + 70], TEXT) for at in range(MAX_TOOLS)]  # nearly the most values
    text = call(json.dumps({NAMES[MAX_TOOLS]: "x"}), f"f{MAX_TOOLS - 1}")
    parser, barred = qwens.feed(text, calling(*map(having, fields), strict=strict))
    assert (barred, parser.warnings) == (None, [])
