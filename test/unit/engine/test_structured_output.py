"""`response_format` on the random stand-in, which knows no JSON. `jsonschema` is the judge."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from qwen25_omni_neuron import InputError, Omni, TextDelta
from qwen25_omni_neuron.engine.grammar import compiler
from qwen25_omni_neuron.engine.options import Options
from support.builds import user
from support.media import picture

HI = user("Hi")
PET = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "legs": {"enum": [2, 4]}},
    "required": ["name", "legs"],
}


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def check(reply, schema):
    assert reply.finish_reason == "stop"
    jsonschema.validate(json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker())


def bounded(kind, low, high, bounds):
    return st.lists(bounds, min_size=2, max_size=2).map(
        lambda at: {"type": kind, low: min(at), high: max(at)}
    )


def objects(values):
    def build(properties, required, extra):
        return {"type": "object", "properties": properties, "required": list(properties)[:required], **extra}

    extras = st.sampled_from(
        [{}, {"additionalProperties": False}, {"additionalProperties": {"type": "null"}}]
    )
    return st.builds(build, st.dictionaries(TEXTS, values, min_size=1, max_size=3), st.integers(0, 3), extras)


def arrays(values):
    sizes = bounded("array", "minItems", "maxItems", st.integers(0, 3))
    return st.builds(lambda size, items: {**size, "items": items}, sizes, values)


TEXTS = st.text(max_size=3) | st.sampled_from(["<tool_call>", "<|im_end|>", "e\u0301", '"}\n', "$ref"])
LEAVES = st.one_of(
    st.sampled_from(
        [{"type": "boolean"}, {"type": ["null", "integer"]}, {"type": "number"}, {"type": "string"}]
    ),
    st.sampled_from(["^[a-c]{2}-\\d$", "^(x|é)+$"]).map(lambda regex: {"type": "string", "pattern": regex}),
    st.sampled_from(["ipv4", "uuid"]).map(lambda name: {"type": "string", "format": name}),
    st.just({"type": "integer", "multipleOf": 7, "exclusiveMinimum": 0, "maximum": 99}),
    st.just({"$ref": "#/$defs/pet"}),
    bounded("string", "minLength", "maxLength", st.integers(0, 5)),
    bounded("integer", "minimum", "maximum", st.integers(-500, 500)),
    bounded("number", "minimum", "maximum", st.integers(-40, 40).map(lambda quarters: quarters / 4)),
    st.lists(TEXTS | st.integers(-9, 9) | st.none(), min_size=1, max_size=3).map(lambda each: {"enum": each}),
)
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: (
        objects(inner)
        | arrays(inner)
        | st.lists(inner, min_size=1, max_size=2).map(lambda each: {"anyOf": each})
    ),
    max_leaves=4,
).map(lambda schema: {**schema, "$defs": {"pet": PET}})
SAMPLING = st.sampled_from(
    [
        {"temperature": 1},
        {"temperature": 2, "top_k": 5, "repetition_penalty": 1.5},
        {"temperature": 1, "top_p": 0.5, "frequency_penalty": 2},
        {"temperature": 1, "stop": ['"', ",", "}"], "ignore_eos": True},
    ]
)


@pytest.mark.slow
def test_every_finished_reply_validates(omni):
    finished = []

    @settings(max_examples=80)
    @given(SCHEMAS, SAMPLING, st.integers(0, 99))
    def answer(schema, sampling, seed):
        reply = omni.generate(HI, response_format=held_to(schema), max_new_tokens=96, seed=seed, **sampling)
        finished.append(reply.finish_reason != "length")
        if finished[-1]:
            check(reply, schema)

    answer()
    assert sum(finished) > 0.6 * len(finished)


def test_a_stream_with_media_beside_other_requests_equals_the_lone_reply(omni):
    messages = user({"type": "image", "image": picture(56, 56)}, "Which pet?")
    options = {"response_format": held_to(PET), "temperature": 1, "seed": 1}
    alone, free = omni.generate(messages, **options), omni.generate(HI, max_new_tokens=20)
    streams = [
        omni.stream(messages, **options),
        omni.stream(HI, max_new_tokens=20),
        omni.stream(messages, **options),
    ]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(list, streams))
    check(alone, PET)
    for (*deltas, reply), expected in zip(results, (alone, free, alone), strict=True):
        assert all(isinstance(each, TextDelta) for each in deltas)
        assert "".join(each.text for each in deltas) == reply.text == expected.text


@pytest.mark.slow
def test_no_option_can_break_the_json(omni):
    tokenizer, config = omni.engine.model.prompts.tokenizer, omni.engine.model.config
    tempting = [*tokenizer.encode(" \n\t"), *tokenizer.all_special_ids, config.thinker.vocab_size - 1]
    assert tempting[-1] >= len(tokenizer)
    options = {"logit_bias": dict.fromkeys(tempting, 100), "stop": '"', "ignore_eos": True}
    reply = omni.generate(HI, response_format=held_to(PET), **options)
    check(reply, PET)
    assert [each.split()[0] for each in reply.warnings] == ["stop", "ignore_eos"]


def test_beside_vllms_llguidance_a_folder_loads_and_only_grammars_are_refused(compiled, monkeypatch):
    monkeypatch.setattr(compiler, "LLGUIDANCE", Version("1.3.0"))
    monkeypatch.delattr(compiler, "from_tokenizer")  # that version's takes only one end token
    tools = [{"type": "function", "function": {"name": "adopt", "parameters": PET}}]
    with Omni.load(compiled, progress=False) as omni:
        assert len(omni.generate(HI, max_new_tokens=2).token_ids) == 2
        for option, value in {"response_format": held_to(PET), "tools": tools}.items():
            with pytest.raises(InputError, match=rf"^{option} .* llguidance 1\.3\.0.*`pip install"):
                omni.generate(HI, **{option: value})


def test_json_object_is_an_object_and_a_cut_reply_says_so(omni):
    closing = dict.fromkeys(omni.engine.model.prompts.tokenizer.encode("}"), 100)
    options = {"response_format": {"type": "json_object"}, "logit_bias": closing}
    assert json.loads(omni.generate(HI, **options).text) == {}
    cut = omni.generate(HI, max_new_tokens=1, **options)
    assert (cut.text, cut.finish_reason) == ("{", "length")


@pytest.mark.parametrize("text", ["<|im_end|>", "a<tool_call>", "e\u0301"])
def test_a_constant_that_the_tokenizer_would_change_is_written_as_it_is(omni, text):
    check(omni.generate(HI, response_format=held_to({"const": text})), {"const": text})


def test_merged_objects_keep_each_others_keys(omni):
    parts = [{"properties": {key: {"const": 1}}, "required": [key]} for key in "ab"]
    schema = {"type": "object", "allOf": parts, "maxProperties": 2}
    assert json.loads(omni.generate(HI, response_format=held_to(schema)).text) == {"a": 1, "b": 1}


def chain(links):
    refs = {str(at): {"allOf": [{"$ref": f"#/$defs/{at + 1}"}]} for at in range(links)}
    return {"$defs": {**refs, str(links): {"type": "null"}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "null"}, "x-guidance": {"lenient": True}}, '"not"'),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-around"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"const": 2**53 + 1}, "const"),
        ({"$ref": "#/$defs/lost"}, "lost"),
        ({"$ref": "#"}, "no value meets it"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        (
            {"allOf": [{"anyOf": [{"required": [f"{key}{at}"]} for key in "ab"]} for at in range(30)]},
            "too large",
        ),
        ({"properties": {str(at): {} for at in range(501)}}, "500 properties"),
        (chain(3000), r"\$ref"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(omni, schema, named):
    with pytest.raises(InputError, match=named) as caught:
        omni.generate(HI, response_format=held_to(schema))
    assert (caught.value.option, caught.value.code) == ("response_format", "unsupported_schema")
    assert "%json" not in str(caught.value)


def test_a_long_chain_of_references_within_the_limit_works(omni):
    assert omni.generate(HI, response_format=held_to(chain(159))).text == "null"


def test_a_grammar_that_gives_up_midway_fails_only_its_request(omni):
    endless = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"]}
    options = {"response_format": held_to({**endless, "$defs": {"a": {"$ref": "#/$defs/a"}}})}
    with omni.stream(HI, response_format=held_to(PET)) as other:
        with pytest.raises(InputError, match="no value meets it"):
            omni.generate(HI, **options)
        check(list(other)[-1], PET)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ("json", "must be"),
        ({"type": "json_schema", "schema": PET}, "must be"),
        (Options, "model_json_schema"),
        (held_to({"maximum": float("nan")}), "plain JSON"),
        (held_to({"const": "\ud800"}), "plain JSON"),
        (held_to(nested(70)), "too large"),
        (held_to({"enum": list(range(60_000))}), "too large"),
        (held_to({"title": "a" * 1_000_001}), "too large"),
    ],
)
def test_a_malformed_format_is_refused(value, problem):
    with pytest.raises(InputError, match=problem) as caught:
        Options(response_format=value)
    assert caught.value.option == "response_format"


def test_checked_options_are_a_copy_that_checks_again_unchanged():
    schema = dict(PET)
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": None}}]
    options = Options(response_format=held_to(schema), tools=tools, tool_choice="f")
    schema.clear()
    assert options.response_format == held_to(PET)
    assert Options(**pickle.loads(pickle.dumps(vars(options)))) == options
    assert Options(response_format={"type": "text"}, tools=[]) == Options()
