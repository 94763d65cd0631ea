"""Checks the choices that `score` is given, and turns them into tokens."""

from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.limits import MAX_CHOICE_CHARACTERS, MAX_CHOICES
from qwen25_omni_neuron.validation import brief


@dataclass(frozen=True)
class Choices:
    """Different texts that a reply could start with."""

    texts: list[str]
    token_ids: list[list[int]]

    @property
    def longest(self) -> int:
        """The number of tokens in the longest choice."""
        return max(map(len, self.token_ids))

    @contextmanager
    def needing_room(self) -> Iterator[None]:
        """Rewords a context overflow inside the block, so that it names the choices, not max_new_tokens."""
        try:
            yield
        except InputError as error:
            if error.code != "context_length_exceeded" or not error.option:
                raise
            cause = str(error).partition(" Either ")[0].replace("the reply", "the longest choice")
            cure = "Shorten the prompt or the choices, or compile with a larger max_model_len."
            raise InputError(f"{cause} {cure}", code=error.code, option="choices") from None


def read_choices(given: Any, tokenize: Callable[[str], list[int]]) -> Choices:
    """Tokenises each text by itself, as the model would write it."""
    # A set has no order for the scores to be in.
    if isinstance(given, str | bytes | Mapping | Set) or not hasattr(given, "__len__") or not len(given):
        raise _refusal(f"choices must be a list of texts such as ['yes', 'no'], not {brief(given)}.")
    if len(given) > MAX_CHOICES:
        cause = f"There are {len(given):,} choices, and the limit is {MAX_CHOICES:,}"
        raise _refusal(f"{cause}. Choose among groups of them first.", "limit_exceeded")
    texts = list(given)
    for index, text in enumerate(texts):
        if not (isinstance(text, str) and text and text.encode(errors="replace").decode() == text):
            raise _refusal(
                f"choices[{index}] must be a text of valid Unicode and not empty, but it is {brief(text)}."
            )
    if (characters := sum(map(len, texts))) > MAX_CHOICE_CHARACTERS:
        cause = f"The choices have {characters:,} characters, and the limit is {MAX_CHOICE_CHARACTERS:,}"
        raise _refusal(f"{cause}. Shorten them.", "limit_exceeded")
    token_ids, first = list(map(tokenize, texts)), dict[tuple[int, ...], int]()
    for index, ids in enumerate(token_ids):
        if not ids:
            raise _refusal(f"choices[{index}] has no token in this model's vocabulary. Spell it otherwise.")
        if (earlier := first.setdefault(tuple(ids), index)) != index:
            raise _refusal(
                f"choices[{index}] repeats choices[{earlier}], {brief(texts[earlier])}. Remove it."
            )
    return Choices(texts, token_ids)


def _refusal(message: str, code: str = "invalid_option") -> InputError:
    return InputError(message, code=code, option="choices")
