"""`/tokenize`: the tokens of a text, or the size of a chat request's prompt, in vLLM's shape."""

import asyncio
from dataclasses import asdict
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from qwen25_omni_neuron.engine.grammar.schemas import description_warnings
from qwen25_omni_neuron.inputs.messages.parsing import MAX_CHARACTERS
from qwen25_omni_neuron.serving.chat.ignored import ignored_warnings
from qwen25_omni_neuron.serving.chat.request import ChatBody, parse_chat
from qwen25_omni_neuron.serving.http.bodies import checked_body
from qwen25_omni_neuron.serving.http.errors import HttpError, spelled_as
from qwen25_omni_neuron.serving.service import Service


class _TextBody(BaseModel):
    """A text to tokenize, with no template around it."""

    model_config = ConfigDict(strict=True)

    prompt: str = Field(max_length=MAX_CHARACTERS)
    model: str | None = None


TokenizeBody = ChatBody | _TextBody


async def tokenize(raw: Any, service: Service) -> dict[str, Any]:
    """Answers a body that has a `prompt`, or else is a chat request. No graph runs."""
    if not isinstance(raw, dict) or ("prompt" in raw) == ("messages" in raw):
        problem = "The body must be a JSON object with either `messages` or `prompt`."
        raise HttpError(400, "invalid_option", problem)
    raw.pop("add_special_tokens", None)  # Qwen's tokenizer adds none either way
    return await (_text_tokens if "prompt" in raw else _chat_count)(raw, service)


async def _text_tokens(raw: dict[str, Any], service: Service) -> dict[str, Any]:
    body = checked_body(_TextBody, raw, "prompt", {})
    service.check_model(body.model)
    with service.admission.preparing():
        tokens = await asyncio.to_thread(service.omni.engine.model.prompts.tokenize, body.prompt)
    return {"count": len(tokens), "max_model_len": service.info.max_model_len, "tokens": tokens}


async def _chat_count(raw: dict[str, Any], service: Service) -> dict[str, Any]:
    request = await parse_chat(raw, service)
    service.check_model(request.model)
    with spelled_as(request.spellings):
        fields = asdict(await service.media.count(request.messages, request.options))
    limit = request.spellings["max_new_tokens"]
    fields["warnings"] = [warning.replace("max_new_tokens", limit) for warning in fields["warnings"]]
    fields["warnings"] += ignored_warnings(request.ignored)
    fields["warnings"] += description_warnings(request.options.response_format)
    return {"count": fields.pop("prompt_tokens"), **fields}
