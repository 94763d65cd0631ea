"""Splits text into passages that are each short enough for one spoken reply."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

_CLOSERS = "\"'\u201d\u2019)\\]\u300d\u300f\uff09"
_NO_ABBREVIATION = r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St))(?<!\bMrs)"
# Where to cut, from best to worst. Chinese marks are followed by no space.
_BREAKS = [
    re.compile(pattern)
    for pattern in (
        rf"(?:{_NO_ABBREVIATION}\.|[!?\u2026\u061f\u0964])[{_CLOSERS}]*(?=\s+[^\sa-z])"
        rf"|[\u3002\uff01\uff1f]+[{_CLOSERS}]*|\n\s*\n",
        r"[.!?,;:](?=\s)|[\uff0c\uff1b\uff1a\u3001\u2014\n]",
        r"\s",
    )
]


def split_text(text: str, most_seconds: float, most_bytes: int) -> Iterator[str]:
    """Yields passages that end at a sentence, or failing that at a clause, a word or a character."""
    text = text.strip()
    shares = (max(_seconds(each) / most_seconds, len(each.encode()) / most_bytes) for each in text)
    filled = list(accumulate(shares, initial=0.0))
    breaks = [[match.end() for match in pattern.finditer(text)] for pattern in _BREAKS]
    breaks.append([at for at, each in enumerate(text) if not unicodedata.category(each).startswith("M")])
    start = 0
    while start < len(text):
        end = max(bisect_right(filled, filled[start] + 1) - 1, start + 1)
        if end < len(text):
            latest = (places[index - 1] for places in breaks if (index := bisect_right(places, end)))
            end = next((place for place in latest if place > start), end)
        if passage := text[start:end].strip():
            yield passage
        start = end


def _seconds(character: str) -> float:
    """A rough guess at how long a slow speaker takes over a character."""
    category = unicodedata.category(character)
    if category[0] in "NS":  # a digit or a symbol is a word or more
        return 0.5
    if unicodedata.east_asian_width(character) in ("W", "F"):  # a syllable
        return 0.3
    return 0.2 if category == "Lu" else 0.075  # capitals may be spelled out
