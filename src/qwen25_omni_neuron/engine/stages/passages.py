"""Cuts a reply into passages as it is written. The Talker starts again for each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from torch import Tensor

from qwen25_omni_neuron.components.buckets import CODES_A_SECOND, MAX_SPEECH_TOKENS
from qwen25_omni_neuron.engine.channels import Channel
from qwen25_omni_neuron.engine.pacing.listener import SpeechProgress
from qwen25_omni_neuron.inputs.script.sentences import seconds_to_say, sentence_starts, words_of

PASSAGE_SECONDS = MAX_SPEECH_TOKENS / CODES_A_SECOND / 2  # a slow speaker then fills half the Talker's cache
# A passage that finds no end of a sentence is cut between words, and at last anywhere. These lengths are a
# slow speaker's, and the Talker's cache holds 82 s.
WORD_CUT_SECONDS, ANY_CUT_SECONDS = 65, 70
CONTEXT_TOKENS, LOOK_AHEAD_TOKENS = 48, 3  # around a place, to tell whether a sentence begins there
# A Talker that has spoken this many times as long as a slow speaker would, and this much more, has run away.
RUNAWAY_FACTOR, RUNAWAY_SECONDS = 2, 10


@dataclass(eq=False)
class Passage:
    """What the Talker speaks in one run."""

    states: Channel[Tensor] = field(default_factory=Channel)  # one for each token
    text: str = ""  # once `states` is closed, or the Talker has stopped short of that
    first_code: int | None = None  # among the speech's, once the Talker has begun it
    codes: int = 0
    is_cut: bool = False  # the Talker was stopped, and did not end it by itself
    reached_limit: bool = False  # it was max_speech_tokens that stopped it

    def most_codes(self) -> int:
        """The number of codes after which the Talker has run on far past this passage's text."""
        if not self.states.closed:
            return MAX_SPEECH_TOKENS
        seconds = RUNAWAY_FACTOR * seconds_to_say(self.text) + RUNAWAY_SECONDS
        return min(MAX_SPEECH_TOKENS, math.ceil(seconds * CODES_A_SECOND))

    @property
    def spoken_text(self) -> str:
        """An estimate of the words that its codes hold. The model gives no word timings."""
        seconds = self.codes / CODES_A_SECOND
        if not self.is_cut or seconds_to_say(self.text) <= seconds:
            return self.text if self.codes else ""
        words = words_of(self.text)
        ends = accumulate(map(seconds_to_say, words))
        return "".join(word for word, end in zip(words, ends, strict=True) if end <= seconds)


class Passages(Channel[Passage]):
    """A speech's passages. It tells `progress` how much text the Talker has before it."""

    def __init__(self, progress: SpeechProgress) -> None:
        super().__init__()
        self.progress = progress
        self._talking: Passage | None = None

    def begin(self, passage: Passage, code: int) -> None:
        """Notes that the Talker has come to a passage."""
        passage.first_code, self._talking = code, passage
        self.note_text()

    def note_text(self) -> None:
        """Updates the text's counts in `progress`. Call it after adding states, or closing them."""
        passage, progress = self._talking or self.items[0], self.progress
        progress.opening_tokens = len(self.items[0].states.items)
        progress.text_start = passage.first_code or 0
        progress.text_end = progress.text_start + len(passage.states.items)
        progress.text_ended = passage.states.closed or progress.codes_ended


class ReplyCutter:
    """Ends a passage at the first sentence after `PASSAGE_SECONDS`. The tokens alone decide where."""

    def __init__(self, passages: Passages, decode: Callable[[Sequence[int]], str]) -> None:
        self._passages, self._decode = passages, decode
        self._first = self._next = 0  # the open passage's first token, and the first that it has not got
        self._seconds = 0.0
        passages.items.append(Passage())

    def update(self, tokens: Sequence[int], states: Sequence[Tensor], is_last: bool) -> None:
        """Takes the states of all the tokens that may be spoken so far. `is_last` says that no more come."""
        passages = self._passages
        if passages.closed:
            return
        while (at := self._next) < len(states):
            if self._seconds >= PASSAGE_SECONDS:
                if len(states) < at + LOOK_AHEAD_TOKENS and not is_last:
                    break
                if self._begins_passage(tokens[: min(len(states), at + LOOK_AHEAD_TOKENS)]):
                    self._close(tokens)
                    passages.items.append(Passage())
            passages.items[-1].states.items.append(states[at])
            self._seconds += seconds_to_say(self._decode(tokens[at : at + 1]))
            self._next += 1
        if is_last:
            self._close(tokens)
            passages.closed = True
        passages.note_text()

    def _begins_passage(self, tokens: Sequence[int]) -> bool:
        start = max(self._first, self._next - CONTEXT_TOKENS)
        before, text = self._decode(tokens[start : self._next]), self._decode(tokens[start:])
        after = text[len(before) :]
        if not text.startswith(before) or not after.strip():  # the first is a cut inside a character
            return False
        if self._seconds >= (WORD_CUT_SECONDS if after[0].isspace() else ANY_CUT_SECONDS):
            return True
        return len(text) - len(after.lstrip()) in sentence_starts(text)

    def _close(self, tokens: Sequence[int]) -> None:
        passage = self._passages.items[-1]
        passage.text, passage.states.closed = self._decode(tokens[self._first : self._next]), True
        self._first, self._seconds = self._next, 0.0
