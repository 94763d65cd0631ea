"""The options of a request. The Python API, the server and the command line all take them from here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from numbers import Integral
from types import SimpleNamespace
from typing import Annotated, Any, TypedDict, get_type_hints

from qwen25_omni_neuron.components.buckets import MAX_ALTERNATIVES
from qwen25_omni_neuron.engine.cache.scope import Scope
from qwen25_omni_neuron.engine.json_options import (
    callable_functions,
    checked_response_format,
    checked_tool_choice,
    checked_tools,
)
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.validation import brief, check_choice, check_number, check_whole

DEFAULT_MAX_NEW_TOKENS = 1024
DEFAULT_VOICE = "Chelsie"
# Stop strings are searched for at every token, on the thread that all requests share.
MAX_STOPS, MAX_STOP_LENGTH = 256, 1000
MAX_BIASES = 4096
MAX_STRING_LENGTH = 4096
SCOPE_OPTIONS = ("cache_salt", "user", "safety_identifier", "prompt_cache_key")


@dataclass(frozen=True)
class Option:
    """What an option means, and which values it takes."""

    help: str
    kind: type  # int, float, bool, str, list for one or more strings, or dict for any JSON
    default: Any = None
    least: float = 0
    most: float = inf
    choices: tuple[str, ...] = ()
    parse: Callable[[Any], Any] | None = None  # checks JSON, and returns its one spelling

    def checked(self, name: str, value: Any) -> Any:
        """Returns the value, or the default for None. Refuses a value that the option does not take."""
        if value is None:
            return self.default
        if self.parse:
            return self.parse(value)
        if self.kind is list:
            return _checked_strings(name, value)
        if self.kind in (int, float):
            (check_whole if self.kind is int else check_number)(name, value, self.least, self.most)
        elif self.choices or self.kind is bool:
            check_choice(name, value, self.choices or (True, False))
        elif name in SCOPE_OPTIONS and not (isinstance(value, str) and len(value) <= MAX_STRING_LENGTH):
            problem = f"{name} must be a string of up to {MAX_STRING_LENGTH:,} characters."
            raise InputError(problem, code="invalid_option", option=name)
        return value


def _checked_biases(biases: Any) -> dict[int, float]:
    if not isinstance(biases, Mapping) or len(biases) > MAX_BIASES:
        problem = f"logit_bias must map up to {MAX_BIASES:,} token ids to numbers, not {brief(biases)}."
        raise InputError(problem, code="invalid_option", option="logit_bias")
    checked = {}
    for key, bias in biases.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 10 else key  # from JSON
        if not isinstance(token, Integral) or token < 0:
            problem = f"The keys of logit_bias must be token ids, not {brief(key)}."
            raise InputError(problem, code="invalid_option", option="logit_bias")
        check_number("logit_bias", bias, -100, 100)
        checked[int(token)] = float(bias)
    return checked


class RequestOptions(TypedDict, total=False):
    """The keywords of a request. None stands for the default."""

    voice: Annotated[str | None, Option("Speak the reply in this voice: Chelsie or Ethan.", str)]
    max_new_tokens: Annotated[
        int | None,
        Option("The most tokens of text. By default 1,024, or what the context leaves.", int, least=1),
    ]
    max_speech_tokens: Annotated[
        int | None,
        Option("The most tokens of speech, at 50 a second. By default all the text is spoken.", int, least=1),
    ]
    temperature: Annotated[float | None, Option("How random the text is. 0 is greedy.", float, 0.0)]
    top_k: Annotated[int | None, Option("Sample from this many likeliest tokens. 0 allows all.", int, 0)]
    top_p: Annotated[
        float | None,
        Option("Sample from the likeliest tokens whose probabilities add up to this.", float, 1.0, most=1),
    ]
    min_p: Annotated[
        float | None,
        Option("Sample from the tokens that have this share of the likeliest's chance.", float, 0.0, most=1),
    ]
    repetition_penalty: Annotated[
        float | None, Option("Above 1, tokens already seen become less likely.", float, 1.0, 0.01, 100)
    ]
    presence_penalty: Annotated[
        float | None, Option("Taken from the logit of each token that the reply has used.", float, 0.0, -2, 2)
    ]
    frequency_penalty: Annotated[
        float | None,
        Option("Taken from a token's logit each time that the reply uses it.", float, 0.0, -2, 2),
    ]
    logit_bias: Annotated[
        Mapping[Any, float] | None,
        Option(
            "Maps token ids to a number from -100 to 100, added to their logits.", dict, parse=_checked_biases
        ),
    ]
    logprobs: Annotated[bool | None, Option("Give the log probability of each token.", bool, False)]
    top_logprobs: Annotated[
        int | None,
        Option(
            "With logprobs, also give this many likeliest tokens at each step.", int, 0, most=MAX_ALTERNATIVES
        ),
    ]
    ignore_eos: Annotated[bool | None, Option("Go on past the end token, to the token limit.", bool, False)]
    response_format: Annotated[
        Mapping[str, Any] | None,
        Option("Hold the reply to JSON, or to a schema.", dict, parse=checked_response_format),
    ]
    tools: Annotated[
        Sequence[Mapping[str, Any]] | None,
        Option("The functions that the model may call.", dict, parse=checked_tools),
    ]
    tool_choice: Annotated[
        str | Mapping[str, Any] | None,
        Option(
            "Whether to call a tool: auto, none, required, or its name.",
            str,
            "auto",
            parse=checked_tool_choice,
        ),
    ]
    parallel_tool_calls: Annotated[bool | None, Option("Allow several tool calls in a reply.", bool, True)]
    stop: Annotated[str | Sequence[str] | None, Option("End the reply before this text.", list, ())]
    speech_temperature: Annotated[float | None, Option("How random the speech is. 0 is greedy.", float, 0.9)]
    speech_quality: Annotated[
        str | None,
        Option(
            "`fast` makes speech in a quarter of the steps. `live` starts a stream soonest.",
            str,
            "high",
            choices=("high", "fast", "live"),
        ),
    ]
    exact_prompt: Annotated[
        bool | None,
        Option("With a voice, keep the messages as given, without Qwen's system prompt.", bool, False),
    ]
    continue_final_message: Annotated[
        bool | None, Option("Go on with the text of the last message, in place of a new turn.", bool, False)
    ]
    use_audio_in_video: Annotated[
        bool | None, Option("Listen to each video's sound. By default, wherever it can be heard.", bool)
    ]
    seed: Annotated[
        int | None, Option("Makes a sampled reply repeatable.", int, least=-(2**63), most=2**64 - 1)
    ]
    user: Annotated[str | None, Option("Names the end user, whose cached rows nobody else reuses.", str)]
    safety_identifier: Annotated[str | None, Option("Keeps cached rows apart, as `user` does.", str)]
    prompt_cache_key: Annotated[str | None, Option("Keeps cached rows apart, as `user` does.", str)]
    cache_salt: Annotated[str | None, Option("Keeps cached rows apart, even the system prompt's.", str)]


class SpeechOptions(TypedDict, total=False):
    """Those of `RequestOptions` that apply to a text that is read aloud."""

    voice: str | None
    max_speech_tokens: int | None
    speech_temperature: float | None
    speech_quality: str | None
    seed: int | None


class ScoreOptions(TypedDict, total=False):
    """Those of `RequestOptions` that shape a prompt or say whose cache it uses. `score` takes them."""

    tools: Sequence[Mapping[str, Any]] | None
    continue_final_message: bool | None
    use_audio_in_video: bool | None
    user: str | None
    safety_identifier: str | None
    prompt_cache_key: str | None
    cache_salt: str | None


SPEECH_OPTIONS, SCORE_OPTIONS = tuple(SpeechOptions.__annotations__), tuple(ScoreOptions.__annotations__)
OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(RequestOptions, include_extras=True).items()
}
# What to write for the options of transformers' `generate`. Its thinker_ prefix is simply left off.
_FROM_TRANSFORMERS = {
    "speaker": "voice",
    "return_audio": "voice: name one for speech, or leave it out for text alone",
    "do_sample": "temperature: 0 is greedy, and more samples",
    "max_length": "max_new_tokens, which leaves out the prompt",
    "stop_strings": "stop",
    "talker_max_new_tokens": "max_speech_tokens",
    "talker_temperature": "speech_temperature",
    "talker_do_sample": "speech_temperature: 0 is greedy, and more samples",
    **{name: name for name in OPTIONS},
}


def our_name_for(name: str) -> str | None:
    """Says what to write for an option of transformers, or returns None where we have no such option."""
    return _FROM_TRANSFORMERS.get(name.removeprefix("thinker_"))


class Options(SimpleNamespace):
    """The checked value of each of `RequestOptions`, as attributes."""

    # With `logprobs`, a text completion also scores its end token and, if it is echoed, its prompt.
    scores_end_token = scores_prompt = False

    def __init__(self, **given: Any) -> None:
        for name in given.keys() - OPTIONS.keys():
            if ours := our_name_for(name):
                raise InputError(f"{name} is transformers' option. Here, use {ours}.", code="invalid_option")
            check_choice("option", name, OPTIONS)
        super().__init__(**{name: option.checked(name, given.get(name)) for name, option in OPTIONS.items()})
        if self.top_logprobs and not self.logprobs:
            raise InputError(
                "top_logprobs needs logprobs. Set that too.", code="invalid_option", option="top_logprobs"
            )
        callable_functions(self.tools, self.tool_choice)

    def scope(self, session: str | None = None) -> Scope | None:
        """Whom the request shares cached rows with. `session` names a live conversation."""
        names = (getattr(self, name) for name in SCOPE_OPTIONS)
        return Scope.of(*names, session, is_one_conversation=session is not None)

    def text_limit(self, room: int) -> int:
        """The most tokens that the reply may have, after a prompt that leaves `room` for so many."""
        return self.max_new_tokens or min(DEFAULT_MAX_NEW_TOKENS, room)

    @property
    def warnings(self) -> list[str]:
        """Sentences about options that have no effect."""
        warnings = []
        if self.temperature == 0 and (self.top_k > 1 or self.top_p < 1 or self.min_p):
            unused = "min_p has" if self.top_k <= 1 and self.top_p == 1 else "top_k and top_p have"
            warnings.append(f"{unused} no effect on a greedy reply. Set a temperature above 0 to sample.")
        if self.response_format or self.tool_choice not in ("auto", "none"):
            warnings += [
                f"{name} has no effect on JSON or on a tool call, which ends when it is whole."
                for name in ("stop", "ignore_eos")
                if getattr(self, name)
            ]
        return warnings


class UncachedOptions(Options):
    """Options that bypass the cache, for one-off work. Its rows would evict others, and could be probed."""

    def scope(self, session: str | None = None) -> None:
        return None


def speech_options(given: Mapping[str, Any]) -> Options:
    """Checks the options for reading a text aloud, which always has a voice."""
    for name in given:
        check_choice("option", name, SPEECH_OPTIONS)
    return Options(**{**given, "voice": DEFAULT_VOICE} if given.get("voice") is None else given)


def score_options(given: Mapping[str, Any]) -> Options:
    """Checks the options of `score`."""
    for name in given:
        check_choice("option", name, SCORE_OPTIONS)
    return Options(**given)


def _checked_strings(name: str, value: Any) -> tuple[str, ...]:
    texts = (value,) if isinstance(value, str) else value
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) and text for text in texts):
        problem = f"must be a string or a list of strings, none of them empty, not {brief(value)}"
    elif len(texts) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in texts):
        problem = (
            f"takes up to {MAX_STOPS} strings of {MAX_STOP_LENGTH:,} characters. Give fewer or shorter ones"
        )
    else:
        return tuple(texts)
    raise InputError(f"{name} {problem}.", code="invalid_option", option=name)
