"""The body of a text completion."""

import asyncio
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, Field

from qwen25_omni_neuron.components.buckets import MAX_ALTERNATIVES
from qwen25_omni_neuron.engine.options import SCOPE_OPTIONS, Options
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.messages.parsing import check_text
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder
from qwen25_omni_neuron.inputs.types import Prompt
from qwen25_omni_neuron.serving.chat.ignored import ignored_fields
from qwen25_omni_neuron.serving.chat.request import StreamOptions
from qwen25_omni_neuron.serving.config import SAMPLING_DEFAULTS
from qwen25_omni_neuron.serving.http.bodies import IGNORED, checked_body, option_field, option_fields
from qwen25_omni_neuron.serving.http.errors import HttpError, spelled_as
from qwen25_omni_neuron.serving.service import Service

MAX_PROMPTS = 1024
MAX_TOKENS = 2**20  # in all of a body's prompts
MAX_LOGPROBS = 2**21  # in the answer, which takes some 30 bytes for each
SPELLINGS = {"max_new_tokens": "max_tokens"}

_CURES = {
    "messages": "Use /v1/chat/completions",
    "top_logprobs": "Give the number as logprobs",
    "prompt_logprobs": "Use echo with logprobs",
}
_SAME_NAME = (
    *SAMPLING_DEFAULTS,
    *SCOPE_OPTIONS,
    "logit_bias",
    "ignore_eos",
    "response_format",
    "stop",
    "seed",
)
_OptionFields: Any = option_fields(_SAME_NAME)


class CompletionsBody(_OptionFields):
    """The fields of a text completion."""

    model_config = ConfigDict(strict=True)

    prompt: str | list[Any] = Field(description="A text, token ids, or a list of either.")
    model: str | None = None
    max_tokens: int | None = option_field("max_new_tokens", ge=0)
    echo: bool | None = Field(None, description="Return the prompt too, before the reply.")
    logprobs: int | None = Field(
        None,
        ge=0,
        le=MAX_ALTERNATIVES,
        description="Give each token's log probability, and those of this many likeliest tokens.",
    )
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    add_special_tokens: bool | None = None  # vLLM's. Qwen's tokenizer adds none either way.


@dataclass(frozen=True)
class CompletionsRequest:
    """A checked request, in the engine's terms."""

    prompts: list[Prompt]
    echoes: list[str]  # what goes before each reply
    options: Options
    wants_reply: bool  # or else max_tokens is 0, and the one token that is drawn is dropped
    stream: bool
    include_usage: bool
    ignored: list[str]


async def parse_completions(raw: Any, service: Service) -> CompletionsRequest:
    """Checks a body and builds all of its prompts, so that a bad one is refused before any runs."""
    with service.admission.preparing(), spelled_as(SPELLINGS):
        return await asyncio.to_thread(_parse, raw, service)


def _parse(raw: Any, service: Service) -> CompletionsRequest:
    body = checked_body(CompletionsBody, raw, "prompt", _CURES)
    service.check_model(body.model)
    if body.max_tokens == 0 and not body.echo:
        problem = "With max_tokens 0 there is nothing to return. Raise it, or set echo."
        raise HttpError(400, "invalid_option", problem, "max_tokens")
    given = {name: getattr(body, name) for name in _SAME_NAME} | {
        "max_new_tokens": 1 if body.max_tokens == 0 else body.max_tokens,
        "stop": body.stop or None,
        "top_k": 0 if body.top_k == -1 else body.top_k,  # vLLM's way to turn it off
        "logprobs": body.logprobs is not None,
        "top_logprobs": body.logprobs,
    }
    options = service.options(**given)
    options.scores_end_token, options.scores_prompt = True, options.logprobs and bool(body.echo)
    service.omni.prompt_options(options)

    builder, texts = service.omni.engine.model.prompts, _listed(body.prompt)
    prompts = _build_all(texts, builder, 0 if body.max_tokens == 0 else options.max_new_tokens)
    _check_logprobs(prompts, options, service.info.max_model_len)
    decode = builder.tokenizer.backend_tokenizer.decode
    echoes = [
        "" if not body.echo else each if isinstance(each, str) else decode(each, skip_special_tokens=False)
        for each in texts
    ]
    streaming = body.stream_options or StreamOptions()
    ignored = ignored_fields({name: raw[name] for name in raw if name in IGNORED}) + streaming.ignored
    return CompletionsRequest(
        prompts,
        echoes,
        options,
        body.max_tokens != 0,
        bool(body.stream),
        bool(streaming.include_usage),
        ignored,
    )


def _listed(prompt: str | list[Any]) -> list[Any]:
    is_one = isinstance(prompt, str) or not (prompt and isinstance(prompt[0], str | list))
    if not is_one and len(prompt) > MAX_PROMPTS:
        raise _too_many(f"There are {len(prompt):,} prompts, and the limit is {MAX_PROMPTS:,}")
    return [prompt] if is_one else list(prompt)


def _build_all(given: list[Any], builder: PromptBuilder, max_new_tokens: int | None) -> list[Prompt]:
    prompts, tokens = [], 0
    for index, each in enumerate(given):
        place = f"prompt[{index}]" if len(given) > 1 else "prompt"
        try:
            prompts.append(
                builder.build_plain(
                    each if isinstance(each, list) else check_text(each, place), max_new_tokens
                )
            )
        except InputError as error:
            message = f"{place}: {error}" if len(given) > 1 else str(error)
            raise InputError(message, code=error.code, option=error.option) from None
        if (tokens := tokens + len(prompts[-1])) > MAX_TOKENS:
            raise _too_many(f"The prompts have more than {MAX_TOKENS:,} tokens together")
    return prompts


def _check_logprobs(prompts: list[Prompt], options: Options, max_model_len: int) -> None:
    if options.logprobs:
        replies = sum(options.text_limit(max_model_len - len(each)) for each in prompts)
        count = (replies + options.scores_prompt * sum(map(len, prompts))) * (1 + options.top_logprobs)
        if count > MAX_LOGPROBS:
            raise _too_many(
                f"The answer could hold {count:,} log probabilities, and the limit is {MAX_LOGPROBS:,}"
            )


def _too_many(cause: str) -> HttpError:
    return HttpError(400, "limit_exceeded", f"{cause}. Send fewer prompts at a time.", "prompt")
