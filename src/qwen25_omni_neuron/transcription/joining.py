"""Joins the pieces' texts, whole or as they are written."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from qwen25_omni_neuron.transcription.pieces import Piece

_UNSPACED = re.compile("[\u0e00-\u0e7f\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]{2}")  # Thai, Japanese, Chinese


def join(texts: Iterable[str]) -> str:
    """Joins texts with spaces, unless their script has none."""
    joined = ""
    for text in filter(None, map(str.strip, texts)):
        joined += _separator(joined, text) + text
    return joined


class StreamJoiner:
    """Takes the deltas of pieces that run side by side, and sends deltas that add up to their `join`."""

    def __init__(self, pieces: Iterable[Piece], send: Callable[[str], None]) -> None:
        self._left, self._send = deque(pieces), send
        self._texts: dict[Piece, str] = defaultdict(str)
        self._ended: set[Piece] = set()
        self._last_delta, self._sent = "", 0  # characters of the first piece that is left

    def add(self, piece: Piece, text: str) -> None:
        """Takes more of a piece's text."""
        self._texts[piece] += text
        self._flush()

    def end(self, piece: Piece) -> None:
        """Notes that a piece's text is whole."""
        self._ended.add(piece)
        self._flush()

    def _flush(self) -> None:
        while self._left:
            text = self._texts[self._left[0]].strip()
            if delta := text[self._sent :]:
                self._send(delta if self._sent else _separator(self._last_delta, delta) + delta)
                self._last_delta, self._sent = delta, len(text)
            if self._left[0] not in self._ended:
                return
            self._left.popleft()
            self._sent = 0


def _separator(before: str, after: str) -> str:
    return "" if not before or _UNSPACED.match(before[-1] + after[0]) else " "
