"""The fields of a transcription, from a form or a batch line, and what the model is asked."""

from typing import Any, Literal

import numpy as np
from fastapi import Request
from pydantic import BaseModel, Field

from qwen25_omni_neuron.engine.options import OPTIONS
from qwen25_omni_neuron.inputs.prompt.media import Prepared
from qwen25_omni_neuron.serving.http.errors import HttpError, unsupported, validated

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
    """The fields beside the file."""

    model: str | None = None
    language: str = Field("", max_length=64)
    prompt: str = Field("", max_length=100_000)
    response_format: Literal["json", "text"] = "json"
    temperature: float | None = Field(None, description=OPTIONS["temperature"].help)
    seed: int | None = Field(None, description=OPTIONS["seed"].help)
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"

    def messages(self, samples: np.ndarray | Prepared) -> list[dict[str, Any]]:
        """Makes the conversation that asks for the transcript of `samples`."""
        language = _LANGUAGES.get(self.language.lower().partition("-")[0], self.language)
        text = _INSTRUCTION.format(f"{language} " if language else "")
        if language == "Chinese":
            text = _CHINESE_INSTRUCTION
        if self.prompt:
            text = f"Context, for names and spelling only: {self.prompt}\n{text}"
        content = [{"type": "text", "text": text}, {"type": "audio", "audio": samples}]
        return [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": content}]


def parse_fields(raw: dict[str, Any]) -> TranscriptionFields:
    """Checks the fields of a transcription. An empty one counts as absent."""
    given = {name: value for name, value in raw.items() if value not in (None, "")}
    fields = validated(TranscriptionFields, given)
    for name in given:
        if name not in TranscriptionFields.model_fields or (name == "stream" and fields.stream):
            raise unsupported(name)
    return fields


async def read_form(http: Request) -> tuple[bytes, TranscriptionFields]:
    """Reads the uploaded recording and its fields from a multipart body."""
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
    """Describes the form for the OpenAPI schema."""
    schema = TranscriptionFields.model_json_schema()
    schema["properties"]["file"] = {"type": "string", "format": "binary"}
    content = {"multipart/form-data": {"schema": {**schema, "required": ["file"]}}}
    return {"requestBody": {"required": True, "content": content}}
