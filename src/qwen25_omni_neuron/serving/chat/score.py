"""`/v1/score`: how likely each of some choices is as the start of a chat's reply."""

import asyncio
import time
import uuid
from typing import Any

from pydantic import ConfigDict, Field

from qwen25_omni_neuron.engine.options import SCORE_OPTIONS
from qwen25_omni_neuron.serving.chat.ignored import ignored_warnings, warnings_field
from qwen25_omni_neuron.serving.chat.request import ProcessorOptions, parse_chat
from qwen25_omni_neuron.serving.http.bodies import IGNORED, checked_body, option_fields
from qwen25_omni_neuron.serving.service import Service

_CURES = dict.fromkeys(("text_1", "text_2"), "This route is not vLLM's. Send messages and choices")
_OptionFields: Any = option_fields(SCORE_OPTIONS)


class ScoreBody(_OptionFields):
    """The fields of a chat completion that shape its prompt, and the choices."""

    model_config = ConfigDict(strict=True)

    messages: list[dict[str, Any]] = Field(min_length=1)
    choices: list[str] = Field(description="The texts to score.")
    model: str | None = None
    mm_processor_kwargs: ProcessorOptions | None = None
    add_generation_prompt: bool | None = None


async def score(raw: Any, service: Service) -> dict[str, Any]:
    """Answers a body with a score for each of its choices, in order."""
    body = await asyncio.to_thread(checked_body, ScoreBody, raw, "messages", _CURES)
    shared = {*ScoreBody.model_fields, *IGNORED} - {"choices"}
    chat = await parse_chat({name: raw[name] for name in raw if name in shared}, service)
    service.check_model(chat.model)
    scores = (await service.score(chat.messages, body.choices, chat.options)).as_json()
    warnings = warnings_field([*ignored_warnings(chat.ignored), *scores.pop("warnings")])
    head = {"id": f"score-{uuid.uuid4().hex}", "object": "score", "created": int(time.time())}
    return {**head, "model": service.model_name, **scores, **warnings}
