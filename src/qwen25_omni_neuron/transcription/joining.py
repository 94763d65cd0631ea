"""Joins the pieces' texts, whole or as they are written."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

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

    def __init__(self, pieces: Sequence[Piece], send: Callable[[str], None]) -> None:
        self._pieces, self._send = pieces, send  # the caller may add pieces
        self._texts: dict[Piece, str] = defaultdict(str)
        self._ended: set[Piece] = set()
        self._current, self._last_delta, self._sent = 0, "", 0  # characters of the current piece

    def add(self, piece: Piece, text: str) -> None:
        """Takes more of a piece's text."""
        self._texts[piece] += text
        self._flush()

    def end(self, piece: Piece) -> None:
        """Notes that a piece's text is whole."""
        self._ended.add(piece)
        self._flush()

    def _flush(self) -> None:
        while self._current < len(self._pieces):
            piece = self._pieces[self._current]
            text = self._texts[piece].strip()
            if delta := text[self._sent :]:
                self._send(delta if self._sent else _separator(self._last_delta, delta) + delta)
                self._last_delta, self._sent = delta, len(text)
            if piece not in self._ended:
                return
            self._current, self._sent = self._current + 1, 0


def _separator(before: str, after: str) -> str:
    return "" if not before or _UNSPACED.match(before[-1] + after[0]) else " "
