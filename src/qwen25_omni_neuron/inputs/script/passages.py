"""Splits text to be read aloud into passages: each a forced Thinker reply, and a prompt that asks for it."""

from dataclasses import dataclass
from typing import Any

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.limits import MAX_SPOKEN_CHARACTERS
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder
from qwen25_omni_neuron.inputs.script.sentences import split_text
from qwen25_omni_neuron.inputs.types import Prompt

# The Talker hears the Thinker's states, so the reply should be one that the Thinker expects.
INSTRUCTION = "Read this aloud, word for word:\n"
LEAST_SECONDS = 5.0  # the shortest limit on a passage, so that sentences are not chopped up
_MOST_CHARACTER_BYTES = 4


@dataclass(frozen=True, eq=False)
class ScriptPassage:
    """A prompt without media, and the reply that is dictated for it."""

    prompt: Prompt
    token_ids: list[int]
    text: str


@dataclass(frozen=True, eq=False)
class Script:
    """A text, and the passages in which it is spoken."""

    text: str
    passages: list[ScriptPassage]


def build_script(text: str, prompts: PromptBuilder, reply_seconds: float) -> Script:
    """Splits a text so that each passage fits the context, and should take half of `reply_seconds`."""
    _check(text)
    # A passage appears in both the prompt and the reply. Room counts bytes, as a token has at least one.
    room = (prompts.recipe.max_model_len - prompts.count(_asking_for(""), speaking=True).prompt_tokens) // 2
    passages = []
    for part in split_text(text, max(reply_seconds / 2, LEAST_SECONDS), max(room, _MOST_CHARACTER_BYTES)):
        token_ids = prompts.tokenize(part)
        prompt = prompts.build(_asking_for(part), speaking=True, max_new_tokens=len(token_ids))
        passages.append(ScriptPassage(prompt, token_ids, part))
    return Script(text, passages)


def _asking_for(text: str) -> Any:
    return [{"role": "user", "content": INSTRUCTION + text}]


def _check(text: Any) -> None:
    code = "invalid_input"
    if not isinstance(text, str):
        problem = f"must be a string, not {type(text).__name__}"
    elif len(text) > MAX_SPOKEN_CHARACTERS:
        problem = f"has {len(text):,} characters, and the limit is {MAX_SPOKEN_CHARACTERS:,}. Split it"
        code = "limit_exceeded"
    elif not text.strip():
        problem = "is empty. Give the words to speak"
    elif any("\ud800" <= each <= "\udfff" for each in text):
        problem = "is not valid Unicode. Save it as UTF-8"
    else:
        return
    raise InputError(f"The text {problem}.", code=code, option="text")
