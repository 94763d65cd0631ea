"""Tool calls, on a stand-in that is made to prefer a given reply."""

import json
from unittest.mock import patch

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from qwen25_omni_neuron import InputError, Omni, TextDelta, ToolCallDelta
from qwen25_omni_neuron.engine.grammar.calls import MAX_CALLS, ToolCallParser
from qwen25_omni_neuron.engine.grammar.compiler import GrammarCompiler
from qwen25_omni_neuron.engine.grammar.parser import ReplyParser
from qwen25_omni_neuron.engine.options import Options
from support.builds import user
from support.hub import CHAT_MODEL, require_chat_model
from support.scripting import preferring, tool_call

HI = user("Hi")
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("weather", CITY), tool("now")]
OSLO, NOW = tool_call("weather", {"city": "Oslo"}), tool_call("now", {})


def answer(omni, *pieces, **options):
    """Streams a reply, and checks that its events add up to it."""
    with preferring(omni, *pieces):
        *events, reply = omni.stream(HI, **{"tools": TOOLS, "max_new_tokens": 160, **options})
    assert "".join(each.text for each in events if isinstance(each, TextDelta)) == reply.text
    streamed = {}
    for each in events:
        if isinstance(each, ToolCallDelta):
            key = each.index, each.id, each.name
            streamed[key] = streamed.get(key, "") + each.arguments
    assert streamed == {(at, each.id, each.name): each.arguments for at, each in enumerate(reply.tool_calls)}
    return reply


def calls_of(reply):
    assert reply.finish_reason == "tool_calls"
    return [(each.name, json.loads(each.arguments)) for each in reply.tool_calls]


def test_text_and_then_two_calls(omni):
    reply = answer(omni, f"Let me see.\n{OSLO}\n{NOW}", stop="Oslo")
    assert reply.text == "Let me see."
    assert calls_of(reply) == [("weather", {"city": "Oslo"}), ("now", {})]
    assert len({each.id for each in reply.tool_calls}) == 2


def test_a_tag_that_is_spelled_out_begins_a_call_too(omni):
    reply = answer(omni, "<tool", OSLO.removeprefix("<tool"))
    assert (reply.text, calls_of(reply)) == ("", [("weather", {"city": "Oslo"})])


def test_a_reply_without_a_call_is_plain_text(omni):
    reply = answer(omni, "1 <tool 2\n")
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("1 <tool 2\n", [], "stop")


def test_a_call_that_has_begun_is_held_to_the_tools(omni):
    unit = {"properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
    reply = answer(
        omni, tool_call("shell", {"unit": "K"}), tools=[tool("heat", unit)], parallel_tool_calls=False
    )
    assert calls_of(reply) in ([("heat", {"unit": "C"})], [("heat", {"unit": "F"})])


def test_none_bars_a_call(omni):
    reply = answer(omni, OSLO, tool_choice="none")
    assert not reply.tool_calls
    assert "<tool_call>" not in reply.text


@pytest.mark.parametrize("choice", ["required", "now", {"type": "function", "function": {"name": "now"}}])
def test_a_forced_call_is_made_though_the_model_would_end(omni, choice):
    reply = answer(omni, tools=TOOLS[choice == "required" :], tool_choice=choice, ignore_eos=True)
    assert (reply.text, calls_of(reply)) == ("", [("now", {})])


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"parallel_tool_calls": False}, 1),
        ({"tool_choice": "now"}, 1),
        pytest.param({}, MAX_CALLS, marks=pytest.mark.slow),
    ],
)
def test_a_model_that_repeats_a_call_comes_to_an_end(omni, options, count):
    options = {"tools": [tool("now")], "max_new_tokens": None, **options}
    with patch("qwen25_omni_neuron.api.client.Client.prompt_options", return_value={}):  # leaves room
        assert len(calls_of(answer(omni, f"{NOW}\n" * 20, **options))) == count


def test_with_a_format_the_reply_is_json_or_calls(omni):
    options = {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}
    assert calls_of(answer(omni, NOW, **options)) == [("now", {})]
    reply = answer(omni, '{"city": "<tool', '_call>"}', **options)
    assert (json.loads(reply.text), reply.finish_reason) == ({"city": "<tool_call>"}, "stop")


@pytest.mark.parametrize(("written", "arguments"), [('{"name": "wea', []), ('"city": "Os', ['{"city": "Os'])])
def test_a_call_that_the_limit_cuts_keeps_what_it_has(omni, written, arguments):
    tokens = omni.engine.model.prompts.tokenizer.encode(OSLO[: OSLO.index(written) + len(written)])
    reply = answer(omni, OSLO, max_new_tokens=len(tokens))
    assert (reply.text, reply.finish_reason) == ("", "length")
    assert [each.arguments for each in reply.tool_calls] == arguments


@pytest.mark.slow
def test_a_call_is_never_spoken(omni):
    options = {"voice": "Chelsie", "max_speech_tokens": 12, "seed": 0, "speech_quality": "fast"}
    with_call, without = answer(omni, f"Hm, ok\n{OSLO}", **options), answer(omni, "Hm, ok", **options)
    assert with_call.tool_calls
    assert with_call.codes == without.codes != []
    for choice in ("auto", "required"):
        silent = answer(omni, NOW, tool_choice=choice, **options)
        assert (len(silent.audio), silent.speech_finish_reason, silent.warnings) == (0, "stop", [])


@pytest.mark.parametrize(
    ("city", "named"),
    [
        ({"type": "string", "format": "place"}, "place"),
        ({"type": "string", "not": {"const": ""}}, "not"),
        ({"type": "string", "pattern": "(?!x)"}, "look-around"),
        ({"type": "string", "required": True, "$ref": "#/lost"}, "lost"),
        ({"type": "str"}, "str"),
    ],
)
def test_a_sloppy_tool_works_with_a_warning_unless_it_is_strict(omni, city, named):
    sloppy = {**CITY, "properties": {"city": city}}
    assert answer(omni, "Hello", tools=[tool("weather", sloppy)]).warnings == []
    reply = answer(omni, OSLO, tools=[tool("weather", sloppy)])
    assert calls_of(reply) == [("weather", {"city": "Oslo"})]
    (warning,) = reply.warnings
    assert "weather" in warning
    assert named in warning
    with pytest.raises(InputError, match=f"weather.*{named}") as caught:
        omni.generate(HI, tools=[tool("weather", sloppy, strict=True)])
    assert caught.value.option == "tools"


def test_a_tool_that_is_too_complex_leaves_the_request_working(omni):
    hard = {"properties": {"n": {"type": "integer", "multipleOf": 999_999_937, "minimum": 5}}}
    reply = answer(omni, tool_call("hard", {"n": 5}), tools=[tool("hard", hard)])
    assert calls_of(reply) == [("hard", {"n": 5})]
    assert "Only the names and types" in reply.warnings[0]


def test_the_most_tools_compile_once(omni):
    fields = {
        "type": "object",
        "properties": {key: {"type": "string", "maxLength": 99} for key in "abcdefgh"},
    }
    tools, compiler = [tool(f"tool_{at}", fields) for at in range(128)], omni.engine.model.grammars
    assert compiler.compile(Options(tools=tools)) is compiler.compile(Options(tools=tools)) is not None


@given(
    st.lists(st.dictionaries(st.text('}\n"é'), st.just({}) | st.text('}\n"é')), max_size=3),
    st.integers(1, 40),
)
def test_the_parser_reads_calls_in_pieces_of_any_size(arguments, size):
    text, parser = "\n".join(tool_call("f", each) for each in arguments), ToolCallParser()
    for at in range(0, len(text), size):
        parser.add(text[at : at + size])
    assert [json.loads(each.arguments) for each in parser.calls] == arguments


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": [{"type": "web_search"}]}, "tools must each be.*web_search"),
        ({"tools": [tool('a"b')]}, "tools has a function named"),
        ({"tools": [tool("f"), tool("f")]}, "tools has two functions named f"),
        ({"tools": [tool("f", "city")]}, "tools gives f the parameters"),
        ({"tools": [tool(f"f{at}") for at in range(129)]}, "tools takes up to 128"),
        ({"tool_choice": "required"}, "tool_choice .* needs tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice names 'any'.*weather"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice must be"),
    ],
)
def test_malformed_tools_are_refused(options, problem):
    with pytest.raises(InputError, match=problem) as caught:
        Options(**options)
    assert caught.value.option == problem.split()[0]


@pytest.mark.slow
def test_the_trained_standin_ends_its_forced_calls_by_itself(trained_standin, build):
    question, tools = user("What is the weather in Oslo?"), [tool("get_weather", CITY)]
    with Omni.load(build(trained_standin, buckets=None, max_model_len=1024), progress=False) as omni:
        reply = omni.generate(question, tools=tools, tool_choice="required", max_new_tokens=100)
        for _, arguments in calls_of(reply):
            jsonschema.validate(arguments, CITY)
        assert calls_of(answer(omni, f"Sure.\n{OSLO}")) == [("weather", {"city": "Oslo"})]


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_tokenizer_without_the_tags_spells_them_out(choice):
    require_chat_model()
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    compiler = GrammarCompiler(tokenizer, len(tokenizer), (tokenizer.eos_token_id,))
    parser = ReplyParser(tokenizer.backend_tokenizer, compiler, Options(tools=TOOLS, tool_choice=choice))
    for token in [*tokenizer.encode(f"{OSLO}\n{NOW}"), tokenizer.eos_token_id]:
        assert (allowed := parser.allowed()) is None or allowed[token]
        assert parser.add(token, is_last=False)[0] == ""
    assert calls_of(parser) == [("weather", {"city": "Oslo"}), ("now", {})]
