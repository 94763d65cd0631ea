"""The fields of a transcription, from a form or a batch line, and what the model is asked."""

from typing import Any, Literal

import numpy as np
from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from qwen25_omni_neuron.serving.http.errors import HttpError

# The wording is that of Qwen's cookbook, universal_audio_understanding.ipynb.
SYSTEM_PROMPT = "You are a speech recognition model."
_INSTRUCTION = "Transcribe the {}audio into text without any punctuation marks."
_CHINESE_INSTRUCTION = "请将这段中文语音转换为纯文本，去掉标点符号。"  # noqa: RUF001
_LANGUAGES = {
    "ar": "Arabic",
    "de": "German",
    "en": "English",
    "es": "Spanish",
    "fr": "French",
    "hi": "Hindi",
    "id": "Indonesian",
    "it": "Italian",
    "ja": "Japanese",
    "ko": "Korean",
    "nl": "Dutch",
    "pt": "Portuguese",
    "ru": "Russian",
    "th": "Thai",
    "tr": "Turkish",
    "vi": "Vietnamese",
    "yue": "Cantonese",
    "zh": "Chinese",
}


class TranscriptionFields(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    language: str = Field("", max_length=64)
    prompt: str = Field("", max_length=100_000)
    response_format: Literal["json", "text"] = "json"
    temperature: float = Field(0, ge=0, allow_inf_nan=False)
    seed: int | None = None
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"

    def messages(self, samples: np.ndarray) -> list[dict[str, Any]]:
        language = _LANGUAGES.get(self.language.lower().partition("-")[0], self.language)
        text = _INSTRUCTION.format(f"{language} " if language else "")
        if language == "Chinese":
            text = _CHINESE_INSTRUCTION
        if self.prompt:
            text = f"Context, for names and spelling only: {self.prompt}\n{text}"
        content = [{"type": "text", "text": text}, {"type": "audio", "audio": samples}]
        return [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": content}]


def parse_fields(raw: dict[str, Any]) -> TranscriptionFields:
    try:
        fields = TranscriptionFields.model_validate({k: v for k, v in raw.items() if v not in (None, "")})
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"]))[:100]
        if first["type"] == "extra_forbidden":
            message = f"This server does not support {param!r}. Leave it out."
            raise HttpError(400, "unsupported_option", message, param) from None
        raise HttpError(400, "invalid_option", f"{param or 'The body'}: {first['msg']}.", param) from None
    if fields.stream:
        raise HttpError(
            400, "unsupported_option", "A transcript is not streamed. Leave stream out.", "stream"
        )
    return fields


async def read_form(http: Request) -> tuple[bytes, TranscriptionFields]:
    try:
        async with http.form(max_files=1, max_fields=32) as form:
            raw = dict(form)
            file = raw.pop("file", None)
            if file is None or isinstance(file, str):
                message = "Upload the recording as the part `file` of a multipart/form-data body."
                raise HttpError(400, "invalid_option", message, "file")
            fields = parse_fields(raw)
            return await file.read(), fields
    except ValueError:  # the parser's own errors
        raise HttpError(400, "invalid_request", "The body is not valid multipart/form-data.") from None


def form_schema() -> dict[str, Any]:
    schema = TranscriptionFields.model_json_schema()
    schema["properties"]["file"] = {"type": "string", "format": "binary"}
    content = {"multipart/form-data": {"schema": {**schema, "required": ["file"]}}}
    return {"requestBody": {"required": True, "content": content}}
