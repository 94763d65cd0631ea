"""A reply's text, as its tokens arrive."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Transcript:
    """Releases only whole characters, and nothing that may turn out to begin a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str]) -> None:
        self.text = ""  # released so far
        self.stopped = False
        self._decode, self._stops = decode, stops
        self._held = ""
        self._unfinished: list[int] = []  # tokens whose bytes end inside a character
        self._taken = 0  # characters of theirs that are already in `text` or `_held`
        self._ends: list[int] = []  # for each token, the length of the text through it

    @property
    def released_tokens(self) -> int:
        """How many tokens lie wholly in the released text."""
        return bisect_right(self._ends, len(self.text))

    def add(self, token: int) -> str:
        """Returns the newly released text."""
        self._unfinished.append(token)
        decoded = self._decode(self._unfinished)
        whole = decoded.rstrip(REPLACEMENT)
        self._held += whole[self._taken :]
        self._taken = max(self._taken, len(whole))
        self._ends.append(len(self.text) + len(self._held) + (whole != decoded))
        if whole == decoded:
            self._unfinished, self._taken = [], 0
        return self._release(final=False)

    def finish(self) -> str:
        """Releases what is still held."""
        if self.stopped:
            return ""
        self._held += self._decode(self._unfinished)[self._taken :]
        return self._release(final=True)

    def _release(self, final: bool) -> str:
        held = self._held
        matches = [held.index(stop) for stop in self._stops if stop in held]
        if matches:
            self.stopped, cut = True, min(matches)
        elif final:
            cut = len(held)
        else:
            begins_a_stop = (
                at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops)
            )
            cut = next(begins_a_stop, len(held))
        self.text, self._held = self.text + held[:cut], held[cut:]
        return held[:cut]
