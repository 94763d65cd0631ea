"""Compiles a request's format and tools into a grammar, on the client's side. llguidance releases the GIL."""

import json
import re
import threading
import unicodedata
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

from qwen25_omni_neuron.background import in_background
from qwen25_omni_neuron.engine.grammar.calls import CLOSING_TAG, MAX_CALLS, OPENING_TAG, header_of
from qwen25_omni_neuron.engine.grammar.schemas import UnsupportedSchemaError, as_arguments, narrowed, outline
from qwen25_omni_neuron.engine.json_options import Json, callable_functions, refusal
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.errors import InputError

CACHED_GRAMMARS = 32
LIMITS = LLParserLimits(max_items_in_row=5000, verbose_errors=False)  # an optional key takes 4 items
# One blank, or one line break and its indent, so that a model cannot go on writing blanks.
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


@dataclass(eq=False)
class Grammar:
    """What a reply must follow. Requests share it, and each advances a copy of its matcher."""

    matcher: LLMatcher
    tokenizer: LLTokenizer
    option: str  # the one to name in an error
    waits_for_call: bool  # the reply is free text until a call begins, and the matcher starts after the tag
    warnings: dict[str, str]  # by the name of the tool, for a reply that calls it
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

    def load(self) -> Future[LLTokenizer]:
        """Starts indexing the vocabulary, once. That holds the GIL, so it is best done before any request."""
        with self._lock:
            self._vocabulary = self._vocabulary or in_background(self._index, "qwen25-omni-loader")
            return self._vocabulary

    def compile(self, options: Options) -> Grammar | None:
        """Returns None where nothing constrains the reply."""
        functions = callable_functions(options.tools, options.tool_choice)
        forced, schema = bool(functions) and options.tool_choice != "auto", None
        if options.response_format and not forced:
            schema = options.response_format.get("json_schema", {"schema": {"type": "object"}})["schema"]
        if schema is None and not functions:
            return None
        several = options.parallel_tool_calls and isinstance(options.tool_choice, str)
        key = json.dumps([schema, functions, forced, several])
        with self._lock:
            grammar = self._cache.get(key)
        if grammar is None or grammar.failed:
            grammar = self._compile(schema, functions, forced, several)
            with self._lock:
                self._cache[key] = grammar
        return grammar

    def _index(self) -> LLTokenizer:
        return from_tokenizer(self._tokenizer, self._vocab_size, list(self.end_tokens))

    def _compile(self, schema: Json | None, functions: list[Json], forced: bool, several: bool) -> Grammar:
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
            source = [*rules, *(f"arguments_{at}: {each.rule}" for at, each in enumerate(arguments))]
            matcher = LLMatcher(tokenizer, "\n".join(source), log_level=0, limits=LIMITS)
            matcher.compute_bitmask()  # the first mask is the slowest, and shows a schema that nothing meets
            return matcher

        matcher = matcher_of(arguments := [_arguments_of(each) for each in functions])
        if matcher.is_error() and not all(each.get("strict") for each in functions):
            # Schemas that each look fine can still be too much, alone or together.
            arguments = [
                exact if function.get("strict") else _outline_of(function, matcher.get_error())
                for function, exact in zip(functions, arguments, strict=True)
            ]
            matcher = matcher_of(arguments)
        option = "tools" if schema is None else "response_format"
        if matcher.is_error():
            raise _unsupported(option, "a schema", matcher.get_error())
        warnings = {each.name: each.warning for each in arguments if each.warning}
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
        """llguidance forces the tokenizer's own tokens for a fixed text, which must then spell that text."""
        return unicodedata.is_normalized("NFC", text) and not any(each in text for each in self.added_tokens)

    def _tag(self, tag: str) -> str:
        return f"<[{self.added_tokens[tag]}]>" if tag in self.added_tokens else json.dumps(tag)


@dataclass(frozen=True)
class _Arguments:
    """The rule for one function's arguments, and a warning if it enforces less than the schema."""

    name: str
    rule: str
    warning: str | None = None


def _arguments_of(function: Json) -> _Arguments:
    name, parameters = function["name"], function.get("parameters", {})
    if function.get("strict"):
        subject = f"a schema for {name}"
        if parameters.get("type", "object") != "object":
            raise _unsupported("tools", subject, "its type must be object")
        return _Arguments(name, _exact_rule(as_arguments(parameters), _ONE_LINE, "tools", subject))
    try:
        rule, ignored = _rule(as_arguments(parameters), {**_ONE_LINE, "lenient": True})
    except UnsupportedSchemaError as error:
        return _outline_of(function, str(error))
    warning = f"Part of the schema of {name} was not enforced: {'; '.join(map(_reason, ignored[:5]))}."
    return _Arguments(name, rule, warning if ignored else None)


def _outline_of(function: Json, error: str) -> _Arguments:
    name, (rule, _) = function["name"], _rule(outline(function.get("parameters", {})), _ONE_LINE)
    warning = f"Only the names and types of the arguments of {name} were enforced: {_reason(error)}."
    return _Arguments(name, rule, warning)


def _exact_rule(schema: Json, layout: Json, option: str, subject: str) -> str:
    try:
        return _rule(schema, layout)[0]
    except UnsupportedSchemaError as error:
        raise _unsupported(option, subject, str(error)) from None


def _rule(schema: Json, settings: Json) -> tuple[str, list[str]]:
    """Returns a schema in llguidance's Lark, and what it ignores of it."""
    rule = "%json " + json.dumps({**narrowed(schema), "x-guidance": settings})
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}", limits=LIMITS)
    if failed:
        raise UnsupportedSchemaError(messages[0])
    return rule, messages


def _unsupported(option: str, subject: str, error: str) -> InputError:
    problem = f"has {subject} that cannot be enforced: {_reason(error)}. Remove or simplify that part."
    return refusal(option, problem, "unsupported_schema")


def _reason(error: str) -> str:
    """Cuts a message of llguidance down to what concerns the schema."""
    text = re.split(r"\n +1 \| |\n<|\. Enable |\. This may ", error)[0]
    text = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", text)
    text = text.replace("NoExtensionBias", "no value meets it").replace("Unimplemented keys", "unsupported")
    return " ".join(text.split())[:300].rstrip(".")
