"""Follows one reply: says which tokens may come next, and sorts the chosen ones into text and tool calls."""

import numpy as np
from llguidance import LLMatcher
from tokenizers import Tokenizer

from qwen25_omni_neuron.engine.grammar.calls import OPENING_TAG, ToolCallParser
from qwen25_omni_neuron.engine.grammar.compiler import Grammar, GrammarCompiler
from qwen25_omni_neuron.engine.grammar.schemas import description_warnings
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outputs import FinishReason, ToolCall, ToolCallDelta
from qwen25_omni_neuron.engine.sampling.detokenizer import Detokenizer

_OPENINGS = (f"\n{OPENING_TAG}", OPENING_TAG)


class ReplyParser:
    """Parses a reply: free text or JSON, then any calls. `stop` and `ignore_eos` apply to free text only."""

    def __init__(self, tokenizer: Tokenizer, compiler: GrammarCompiler, options: Options) -> None:
        """Compiles the grammar, so make it on the client's side."""
        self.finish_reason: FinishReason | None = None
        self.calling = False  # whether the text is over and the calls have begun
        self._grammar, self._end_tokens = compiler.compile(options), compiler.end_tokens
        self._format_warnings = description_warnings(options.response_format)
        self._ignore_eos, self._opening_token = options.ignore_eos, compiler.added_tokens.get(OPENING_TAG)
        barred = options.tools and options.tool_choice == "none"
        self.forbidden = [self._opening_token] if barred and self._opening_token is not None else []

        self._matcher: LLMatcher | None = None
        self._stops = options.stop
        if self._grammar and self._grammar.waits_for_call:
            self._stops = (*_OPENINGS, *options.stop)
        elif self._grammar:
            self._matcher, self._stops = self._grammar.matcher.deep_copy(), ()
        self._text, self._call_text = Detokenizer(tokenizer, self._stops), Detokenizer(tokenizer, ())
        self._calls, self._is_first = ToolCallParser(), True

    @property
    def text(self) -> str:
        """The text released so far."""
        return self._text.text

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls so far. The last may be unfinished."""
        return self._calls.calls

    @property
    def warnings(self) -> list[str]:
        """Sentences about what was left unused of this reply's schemas, and about JSON that was cut."""
        known = self._grammar.warnings if self._grammar else {}
        warnings = list(dict.fromkeys(each for call in self.tool_calls for each in known[call.name]))
        if self._matcher is not None and self.finish_reason == "length":
            cut = "a tool call" if self.calling else "its JSON"
            warnings.append(
                f"The token limit cut the reply in {cut}, which may not parse. Allow more tokens."
            )
        return [*self._format_warnings, *warnings]

    @property
    def spoken_tokens(self) -> int | None:
        """How many tokens may be spoken so far, or None for all of them."""
        return self._text.released_tokens if self._stops or self.calling else None

    def allowed(self) -> np.ndarray | None:
        """Returns a mask of the tokens that may come next, or None if any may."""
        if self._matcher is None or self._grammar is None:
            return None
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check(self._grammar, self._matcher)  # or its mask would end the reply as if it were whole
        return np.unpackbits(bits, count=self._grammar.tokenizer.vocab_size, bitorder="little").view(bool)

    def is_end(self, token: int) -> bool:
        """Whether this would be the reply's end token."""
        return token in self._end_tokens and (self._matcher is not None or not self._ignore_eos)

    def add(self, token: int, is_last: bool) -> tuple[str, list[ToolCallDelta]]:
        """Returns the text and the pieces of calls that a token releases. `is_last` is the token limit."""
        text, deltas = "", []
        if self.is_end(token):
            self.finish_reason = "tool_calls" if self.calling else "stop"
        elif self._matcher is None or self._grammar is None:
            text = self._add_free(token)
        else:
            self._matcher.consume_token(token)
            self._check(self._grammar, self._matcher)
            if self._is_first:  # no JSON begins as a tag does
                self.calling = self._grammar.tokenizer.decode_bytes([token]).startswith(b"<")
            if self.calling:
                deltas = self._calls.add(self._call_text.add(token))
            else:
                text = self._text.add(token)
        self._is_first = False
        if is_last and not self.finish_reason:
            self.finish_reason = "length"
        if self.finish_reason and not self.calling:
            text += self._text.finish()
        return text, deltas

    def _add_free(self, token: int) -> str:
        text = self._text.add(token)
        # A fine-tune may have made the tag a special token, which gives no text.
        if self._grammar and (self._text.stop in _OPENINGS or token == self._opening_token):
            text += self._text.finish()
            self.calling, self._matcher = True, self._grammar.matcher.deep_copy()
        elif self._text.stop:
            self.finish_reason = "stop"
        return text

    @staticmethod
    def _check(grammar: Grammar, matcher: LLMatcher) -> None:
        if matcher.is_error():
            raise grammar.failure(matcher.get_error())
