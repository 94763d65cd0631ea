"""Compiles a request's format and tools into a grammar, on the client's side. llguidance releases the GIL."""

import json
import re
import threading
import unicodedata
from concurrent.futures import Future
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from packaging.version import Version

from qwen25_omni_neuron.background import in_background
from qwen25_omni_neuron.engine.grammar.any_order import ONE_LINE, AnyOrderRules
from qwen25_omni_neuron.engine.grammar.calls import CLOSING_TAG, MAX_CALLS, OPENING_TAG, header_of
from qwen25_omni_neuron.engine.grammar.schemas import (
    UnsupportedSchemaError,
    as_arguments,
    json_rule,
    narrowed,
    outline,
)
from qwen25_omni_neuron.engine.json_options import Json, callable_functions, refusal
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.errors import InputError

CACHED_GRAMMARS = 32
LLGUIDANCE, NEEDED_LLGUIDANCE = Version(version("llguidance")), Version("1.9.1")  # vLLM pins an older one
# An optional key takes 4 items of a row. A mask builds a row for each token that can end a piece of JSON.
LIMITS = LLParserLimits(max_items_in_row=5000, step_max_items=1_000_000, verbose_errors=False)
# One blank, or one line break and its indent, so that a model cannot go on writing blanks.
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,40}"}


@dataclass(eq=False)
class Grammar:
    """What a reply must follow. Requests share it, and each advances a copy of its matcher."""

    matcher: LLMatcher
    tokenizer: LLTokenizer
    option: str  # the request's option to name in an error
    waits_for_call: bool  # the reply is free text until a call begins, and the matcher starts after the tag
    warnings: dict[str, tuple[str, ...]]  # by the name of the tool, for a reply that calls it
    failed: bool = False  # the copies share a lexer, which may be spoiled for all of them

    def failure(self, error: str) -> InputError:
        """Returns the error for a matcher that has given up."""
        self.failed = True
        return _unsupported(self.option, "a schema", error)


class GrammarCompiler:
    """Compiles grammars for one tokenizer, and keeps the latest. Any thread may call it."""

    def __init__(self, tokenizer: Any, vocab_size: int, end_tokens: tuple[int, ...]) -> None:
        self.end_tokens = end_tokens
        self.added_tokens: dict[str, int] = tokenizer.get_added_vocab()
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary: Future[LLTokenizer] | None = None
        self._cache, self._lock = LRUCache[str, Grammar](CACHED_GRAMMARS), threading.Lock()

    @property
    def is_usable(self) -> bool:
        """Whether the installed llguidance is new enough for these grammars."""
        return LLGUIDANCE >= NEEDED_LLGUIDANCE

    def load(self) -> Future[LLTokenizer]:
        """Starts indexing the vocabulary, once. That holds the GIL, so it is best done before any request."""
        with self._lock:
            self._vocabulary = self._vocabulary or in_background(self._index, "qwen25-omni-loader")
            return self._vocabulary

    def compile(self, options: Options) -> Grammar | None:
        """Returns the grammar for these options, or None where nothing constrains the reply."""
        functions = callable_functions(options.tools, options.tool_choice)
        forced, schema = bool(functions) and options.tool_choice != "auto", None
        if options.response_format and not forced:
            schema = options.response_format.get("json_schema", {"schema": {"type": "object"}})["schema"]
        if schema is None and not functions:
            return None
        option = "tools" if schema is None else "response_format"
        if not self.is_usable:
            problem = (
                f"cannot be used with llguidance {LLGUIDANCE}, the version that vLLM installs. In an "
                f"environment without vLLM, run `pip install 'llguidance>={NEEDED_LLGUIDANCE}'`."
            )
            raise refusal(option, problem)
        several = options.parallel_tool_calls and isinstance(options.tool_choice, str)
        key = json.dumps([schema, functions, forced, several])
        with self._lock:
            grammar = self._cache.get(key)
        if grammar is None or grammar.failed:
            grammar = self._compile(schema, functions, forced, several, option)
            with self._lock:
                self._cache[key] = grammar
        return grammar

    def _index(self) -> LLTokenizer:
        return from_tokenizer(self._tokenizer, self._vocab_size, list(self.end_tokens))

    def _compile(
        self, schema: Json | None, functions: list[Json], forced: bool, several: bool, option: str
    ) -> Grammar:
        tokenizer, waits_for_call = self.load().result(), schema is None and not forced
        starts = [self._calls_rule(waits_for_call, several)] if functions else []
        rules = [self._call_rule(functions)] if functions else []
        if schema is not None:
            starts.append("reply")
            rules.append(f"reply: {_exact_rule(schema, _INDENTED, 'response_format', 'a schema')}")
        rules.append(f"start: {' | '.join(starts)}")
        if not self._tokenizes_plainly(json.dumps([schema, functions], ensure_ascii=False)):
            rules.append('%llguidance {"no_forcing": true}')

        def matcher_of(arguments: list[_Arguments]) -> LLMatcher:
            source = _source([*rules, *(rule for each in arguments for rule in each.rules)])
            matcher = LLMatcher(tokenizer, source, log_level=0, limits=LIMITS)
            matcher.compute_bitmask()  # the first mask is the slowest, and shows a schema that nothing meets
            return matcher

        arguments = [_arguments_of(each, f"arguments_{at}") for at, each in enumerate(functions)]
        matcher = matcher_of(arguments)
        if matcher.is_error() and not all(each.get("strict") for each in functions):
            # Schemas that each look fine can still be too much, alone or together.
            arguments = [
                arguments[at]
                if each.get("strict")
                else _outline_of(each, f"arguments_{at}", matcher.get_error())
                for at, each in enumerate(functions)
            ]
            matcher = matcher_of(arguments)
        if matcher.is_error():
            raise _unsupported(option, "a schema", matcher.get_error())
        warnings = {each.name: each.warnings for each in arguments}
        return Grammar(matcher, tokenizer, option, waits_for_call, warnings)

    def _calls_rule(self, after_tag: bool, several: bool) -> str:
        tagged = f'{self._tag(OPENING_TAG)} "\\n" call'
        # The token that ended a tag which was spelled out may have brought the line break with it.
        first = '"\\n"? call' if after_tag else tagged
        return f'{first} ("\\n" {tagged}){{0,{MAX_CALLS - 1}}} "\\n"?' if several else first

    def _call_rule(self, functions: list[Json]) -> str:
        calls = [f"{json.dumps(header_of(each['name']))} arguments_{at}" for at, each in enumerate(functions)]
        return f'call: ({" | ".join(calls)}) "}}\\n" {self._tag(CLOSING_TAG)}'

    def _tokenizes_plainly(self, text: str) -> bool:
        """Whether the text is in NFC and has no added token, so llguidance can safely force its tokens."""
        return unicodedata.is_normalized("NFC", text) and not any(each in text for each in self.added_tokens)

    def _tag(self, tag: str) -> str:
        return f"<[{self.added_tokens[tag]}]>" if tag in self.added_tokens else json.dumps(tag)


@dataclass(frozen=True)
class _Arguments:
    """The rules for one function's arguments, and warnings where they differ from the schema."""

    name: str
    rules: list[str]
    warnings: tuple[str, ...] = ()


def _arguments_of(function: Json, start: str) -> _Arguments:
    """Writes the rules for a function's arguments. `start` is the name of the first rule."""
    name, parameters = function["name"], function.get("parameters", {})
    if function.get("strict"):
        subject = f"a schema for {name}"
        if parameters.get("type", "object") != "object":
            raise _unsupported("tools", subject, "its type must be object")
        rule = _exact_rule(as_arguments(parameters), ONE_LINE, "tools", subject)
        return _Arguments(name, [f"{start}: {rule}"])
    try:
        arguments, ignored = _in_any_order(name, as_arguments(parameters), start)
    except UnsupportedSchemaError as error:
        return _outline_of(function, start, str(error))
    warning = f"Part of the schema of {name} was not enforced: {'; '.join(map(_reason, ignored[:5]))}."
    return replace(arguments, warnings=(warning, *arguments.warnings)) if ignored else arguments


def _outline_of(function: Json, start: str, error: str) -> _Arguments:
    arguments, _ = _in_any_order(name := function["name"], outline(function.get("parameters", {})), start)
    warning = f"Only the names and types of the arguments of {name} were enforced: {_reason(error)}."
    return replace(arguments, warnings=(warning, *arguments.warnings))


def _in_any_order(name: str, schema: Json, start: str) -> tuple[_Arguments, list[str]]:
    """Returns the arguments of a function that is not strict, and what llguidance ignores of its schema."""
    rule = json_rule(schema := narrowed(schema), {**ONE_LINE, "lenient": True})
    ignored = _validate([f"start: {rule}"])
    try:
        rules = AnyOrderRules(start, schema)
        _validate([f"start: {start}", *rules.lines])
    except UnsupportedSchemaError as error:
        lines, cause = [f"{start}: {rule}"], _reason(str(error))
    else:
        lines, cause = rules.lines, "an object is merged with another, or limits its keys"
        if not rules.keeps_some_order:
            return _Arguments(name, lines), ignored
    warning = (
        f"The arguments of {name} had to follow the order of its schema, so the model may have left one "
        f"out: {cause}. Simplify the schema."
    )
    return _Arguments(name, lines, (warning,)), ignored


def _exact_rule(schema: Json, layout: Json, option: str, subject: str) -> str:
    try:
        _validate([f"start: {(rule := json_rule(narrowed(schema), layout))}"])
    except UnsupportedSchemaError as error:
        raise _unsupported(option, subject, str(error)) from None
    return rule


def _validate(rules: list[str]) -> list[str]:
    """Returns what llguidance ignores of these rules. Raises if it refuses them."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(_source(rules), limits=LIMITS)
    if failed:
        raise UnsupportedSchemaError(messages[0])
    return messages


def _source(rules: list[str]) -> str:
    return "\n".join(dict.fromkeys(rules))


def _unsupported(option: str, subject: str, error: str) -> InputError:
    problem = f"has {subject} that cannot be enforced: {_reason(error)}. Remove or simplify that part."
    return refusal(option, problem, "unsupported_schema")


def _reason(error: str) -> str:
    """Cuts a message of llguidance down to what concerns the schema."""
    text = re.split(r"\n +\d+ \| |\n<|\. Enable |\. This may ", error)[0]
    text = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", text)
    text = text.replace("NoExtensionBias", "no value meets it").replace("Unimplemented keys", "unsupported")
    text = re.sub(r"panic: assertion failed: grammar\.symbols.*", "it is too large", text, flags=re.DOTALL)
    return " ".join(text.split())[:300].rstrip(".")
