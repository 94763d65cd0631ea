"""The fields of a transcription or a translation, from a form or a batch line."""

from typing import Any, Literal

from fastapi import Request
from pydantic import BaseModel, Field

from qwen25_omni_neuron.engine.options import OPTIONS
from qwen25_omni_neuron.serving.http.errors import HttpError, unsupported, validated
from qwen25_omni_neuron.transcription.formats import task_for
from qwen25_omni_neuron.transcription.task import Task, TranscriptionOptions

_TIMES = "timestamp_granularities"
_CURES = {"translate": "Use /v1/audio/translations", "subtitles": "Set response_format to srt or vtt"}


class TranscriptionFields(BaseModel):
    """The fields beside the file."""

    model: str | None = None
    language: str = Field("", description="The spoken language: an ISO 639 code, a name, or auto.")
    prompt: str = Field("", description="Names and spellings.")
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    punctuation: bool | None = Field(None, description="By default, only for subtitles and translations.")
    audio_track: int | None = Field(None, description="The sound track, counted from 1.")
    temperature: float | None = Field(None, description=OPTIONS["temperature"].help)
    seed: int | None = Field(None, description=OPTIONS["seed"].help)
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"
    timestamp_granularities: list[Literal["segment", "word"]] = []
    # These two are vLLM's. The last event of a stream always has the usage.
    stream_include_usage: bool = True
    stream_continuous_usage_stats: bool = False

    @property
    def subtitles(self) -> bool:
        """Whether the format is one of subtitles."""
        return self.response_format in ("srt", "vtt")

    def task(self, translate: bool) -> Task:
        """Checks what the fields ask of the model."""
        options = self.model_dump(include=set(TranscriptionOptions.__annotations__))
        return task_for(self.response_format, translate=translate, **options)


def parse_fields(raw: dict[str, Any]) -> TranscriptionFields:
    """Checks the fields of a transcription. An empty one counts as absent."""
    given = {name: value for name, value in raw.items() if value not in (None, "")}
    fields = validated(TranscriptionFields, given)
    for name in given:
        if name not in TranscriptionFields.model_fields:
            raise unsupported(name, _CURES.get(name, "Leave it out"))
    if "word" in fields.timestamp_granularities:
        message = f"The model gives no times for words. In {_TIMES}, ask for 'segment' and not for 'word'."
        raise HttpError(400, "unsupported_option", message, _TIMES)
    if fields.stream and fields.subtitles:
        message = "Subtitles are not streamed. Leave stream out, or ask for the response_format json."
        raise HttpError(400, "unsupported_option", message, "stream")
    return fields


async def read_form(http: Request) -> tuple[bytes, TranscriptionFields]:
    """Reads the uploaded recording and its fields from a multipart body."""
    try:
        async with http.form(max_files=1, max_fields=32) as form:
            raw: dict[str, Any] = {name: form[name] for name in form if name != f"{_TIMES}[]"}
            raw[_TIMES] = list(filter(None, form.getlist(_TIMES) + form.getlist(f"{_TIMES}[]")))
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
