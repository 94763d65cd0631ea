"""Finds sentences, and splits text into passages that are each short enough for one spoken reply."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

import sentencex

# The text's language is unknown, so a boundary counts only if the rules of all these find it. Each knows its
# own abbreviations, and every script's full stop. Italian's rules take 30 times as long, and are left out.
_LANGUAGES = ("en", "de", "es", "fr", "pt", "ru")
# On text without spaces, sentencex's time grows with the square of the length, so it is given windows.
_WINDOW, _MARGIN = 1000, 200
_QUOTES = "\"'\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb\u300c\u300d\u300e\u300f"
# sentencex takes a quotation of any length for one sentence, and knows no Markdown, so it is shown neither.
_HIDDEN = re.compile(rf"(?!(?<=\w)['\u2019_]\w)[{_QUOTES}*_]")
# From a sentence's last character to the next one's first. Chinese marks are followed by no space.
_GAP = re.compile(
    r"(?:(?<=[\u3002\uff01\uff1f])|(?<=[\u3040-\u9fff][!?]))"
    r"[\u201d\u2019\u300d\u300f\uff09)*_]*+\s*+(?=\S)"
    rf"|[{_QUOTES}*_]*+(?:\s\u00bb(?!\w))?+\s++(?=\S)"
)
# Ends that may be in mid-sentence: an ordinal (der 2. Weltkrieg) and a quoted cry ("Go!" Tom said).
_DOUBTFUL = re.compile(rf"(?<=\b\d\.)|(?<=\b\d\d\.)|(?<=[!?])\s?[{_QUOTES}](?!\w)")
_CLAUSE_END, _SPACE = re.compile(r"[!?,;:](?=\s)|[\uff0c\uff1b\uff1a\u3001\u2014\n]"), re.compile(r"\s")
SYLLABLES = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # of Chinese, Japanese and Korean
_WORD = re.compile(rf"\s*(?:[{SYLLABLES}]|[^\s{SYLLABLES}]+)")


def words_of(text: str) -> list[str]:
    """Returns each word with the space before it. Where a script has no spaces, a syllable is a word."""
    return _WORD.findall(text)


def sentence_starts(text: str) -> list[int]:
    """Returns the index of the first character of each sentence after the first.

    A boundary that is in doubt is left out. The text may end in mid-word.
    """
    shown = _HIDDEN.sub(" ", text)
    languages = _LANGUAGES if "." in text else _LANGUAGES[:1]  # only a full stop can end an abbreviation
    starts = set()
    for end in set.intersection(*(_sentence_ends(shown, language) for language in languages)):
        if gap := _GAP.match(text, end):
            in_doubt = text[gap.end()].islower() or _DOUBTFUL.match(text, end)
            if not in_doubt or gap[0].count("\n") > 1:
                starts.add(gap.end())
    return sorted(starts)


def _sentence_ends(text: str, language: str) -> set[int]:
    """Returns the index after each sentence's last character, by one language's rules."""
    ends = set()
    for start in range(0, len(text), _WINDOW):
        offset = max(start - _MARGIN, 0)
        for each in sentencex.get_sentence_boundaries(language, text[offset : start + _WINDOW + _MARGIN]):
            end = offset + each["start_index"] + len(each["text"].rstrip())
            if each["text"].strip() and start < end <= start + _WINDOW:
                ends.add(end)
    return ends


def split_text(text: str, most_seconds: float, most_bytes: int) -> Iterator[str]:
    """Yields passages that end at a sentence, or failing that at a clause, a word or a character."""
    text = text.strip()
    shares = (max(_seconds(each) / most_seconds, len(each.encode()) / most_bytes) for each in text)
    filled = list(accumulate(shares, initial=0.0))
    clauses, words = ([match.end() for match in each.finditer(text)] for each in (_CLAUSE_END, _SPACE))
    # From best to worst. The third has the ends of sentences that are in doubt.
    breaks = [sentence_starts(text), clauses, sorted(_sentence_ends(text, _LANGUAGES[0])), words]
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


def seconds_to_say(text: str) -> float:
    """Returns a rough guess at how long a slow speaker takes over a text."""
    return sum(map(_seconds, text))


def _seconds(character: str) -> float:
    """A rough guess at how long a slow speaker takes over a character."""
    category = unicodedata.category(character)
    if category[0] in "NS":  # a digit or a symbol is a word or more
        return 0.5
    if unicodedata.east_asian_width(character) in ("W", "F"):  # a syllable
        return 0.3
    return 0.2 if category == "Lu" else 0.075  # capitals may be spelled out
