"""Counts a transcript's errors: in words, or for Chinese in characters."""

import re
import unicodedata

import jiwer

from qwen25_omni_neuron.inputs.script.sentences import SYLLABLES, words_of

_APOSTROPHE, _PUNCTUATION = re.compile(r"['\u2019]"), re.compile(r"[\W_]+")
_SYLLABLE = re.compile(f"[{SYLLABLES}]")


def normalized_words(text: str) -> list[str]:
    """Returns a text's words, without case or punctuation. Each Chinese character is a word."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return [word.strip() for word in words_of(_PUNCTUATION.sub(" ", _APOSTROPHE.sub("", folded)))]


def count_errors(text: str, transcript: str, insertions: bool = True) -> int:
    """Returns the edit distance in words, up to the text's length, so that one runaway has a bounded cost."""
    said, heard = normalized_words(text), normalized_words(transcript)
    edits = jiwer.process_words(" ".join(said), " ".join(heard))
    return min(len(said), edits.substitutions + edits.deletions + insertions * edits.insertions)


def can_be_scored(written: str, asked: str) -> bool:
    """Whether a reply is in the script that was asked for, and has at least half as many distinct words.

    Counting distinct words keeps out a model that gives one word over and over, as reply and as transcript.
    """
    words, wanted = normalized_words(written), normalized_words(asked)
    return 2 * len(set(words)) >= len(set(wanted)) and _is_chinese(words) == _is_chinese(wanted)


def _is_chinese(words: list[str]) -> bool:
    return 2 * sum(bool(_SYLLABLE.match(word)) for word in words) > len(words)
