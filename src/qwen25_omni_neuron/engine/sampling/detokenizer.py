"""Turns a reply's tokens into text, as they arrive."""

from bisect import bisect_right
from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """Releases only whole characters, and nothing that may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self.text = ""  # released so far
        self.stop: str | None = None  # the stop string that ended it
        self._tokenizer, self._stream, self._stops = tokenizer, DecodeStream(skip_special_tokens=True), stops
        self._held = ""
        self._pending: list[int] = []  # tokens whose bytes end inside a character
        self._ends: list[int] = []  # for each other token, the length of the text through it

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the text."""
        return self.stop is not None

    @property
    def released_tokens(self) -> int:
        """How many tokens lie wholly in the released text."""
        return bisect_right(self._ends, len(self.text))

    def add(self, token: int) -> str:
        """Returns the newly released text."""
        self._pending.append(token)
        text = self._stream.step(self._tokenizer, token)
        if text is None:  # it is a special token, or it ends inside a character
            text = self._tokenizer.decode(self._pending)
            whole = self._held + text.rstrip("\N{REPLACEMENT CHARACTER}")
            if text and not any(stop in whole for stop in self._stops):  # a stop need not wait for the rest
                return ""
        return self._release(text, final=False)

    def finish(self) -> str:
        """Releases what is still held."""
        return "" if self.stopped else self._release(self._tokenizer.decode(self._pending), final=True)

    def _release(self, text: str, final: bool) -> str:
        held = self._held + text
        self._ends += [len(self.text) + len(held)] * len(self._pending)
        self._pending = []
        matches = [(held.index(stop), stop) for stop in self._stops if stop in held]
        if matches:
            cut, self.stop = min(matches, key=lambda match: match[0])
        elif final:
            cut = len(held)
        else:
            begins_a_stop = (
                at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops)
            )
            cut = next(begins_a_stop, len(held))
        self.text, self._held = self.text + held[:cut], held[cut:]
        return held[:cut]
