"""What a client can set for its session, or for one response."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from qwen25_omni_neuron.engine.json_options import MAX_TOOLS, MODES, checked_tools
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.serving.chat.ignored import ignored_fields
from qwen25_omni_neuron.serving.config import SAMPLING_DEFAULTS, SPEECH_DEFAULTS
from qwen25_omni_neuron.serving.http.bodies import option_fields
from qwen25_omni_neuron.serving.http.errors import unsupported
from qwen25_omni_neuron.serving.realtime.audio_settings import Audio, Transcription, TurnDetection
from qwen25_omni_neuron.serving.realtime.fields import Fields, Name, Text, Unused
from qwen25_omni_neuron.serving.realtime.new_items import InputItem
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.validation import check_choice

MAX_ITEMS = 1000  # of a conversation, or of a response's input
# The engine's options that we add to the protocol, under their own names.
_OPTIONS = (*SAMPLING_DEFAULTS, *SPEECH_DEFAULTS, "logit_bias", "stop", "seed", "speech_temperature")
_OptionFields: Any = option_fields([*_OPTIONS, "cache_salt"])


class _Function(Fields):
    """A function that `tool_choice` names."""

    IS_ONE_VALUE: ClassVar = True

    type: Literal["function"] = "function"
    name: Name

    @model_validator(mode="before")
    @classmethod
    def _is_a_flat_function(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and raw.get("type") == "mcp":
            raise unsupported("mcp", "Give the MCP server's tools as functions, and run them in the client")
        if isinstance(raw, dict) and "function" in raw:
            raise unsupported("function", "That is chat's shape. Put the function's fields beside its `type`")
        return raw

    def for_chat(self) -> dict[str, Any]:
        """Returns the function in the nested shape of a chat request."""
        return {"type": self.type, "function": {name: value for name, value in self if name != "type"}}


class _Tool(_Function):
    """A function that the model may call. `Options` checks the rest."""

    description: Text | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _TokenLimits(Fields):
    RESETTABLE: ClassVar = {"post_instructions"}

    post_instructions: int | None = Field(default=None, ge=0)


class Retention(Fields):
    """When a history counts as full, and how much of it is kept then."""

    type: Literal["retention_ratio"] = "retention_ratio"
    # Dropping any turn makes the whole cache useless, so a full history is cut far back at once.
    retention_ratio: float = Field(default=0.5, ge=0, le=1)
    token_limits: _TokenLimits = _TokenLimits()


class _ReplySettings(Fields, _OptionFields):
    NEUTRAL: ClassVar = {"prompt": []}
    MOVED: ClassVar = {
        "modalities": "output_modalities",
        "max_response_output_tokens": "max_output_tokens",
        "voice": "audio.output.voice",
        "output_audio_format": "audio.output.format",
        "input_audio_format": "audio.input.format",
        "input_audio_transcription": "audio.input.transcription",
        "turn_detection": "audio.input.turn_detection",
    }
    RESETTABLE: ClassVar = set(_OPTIONS)

    instructions: Text = ""
    output_modalities: list[Literal["text", "audio"]] = Field(default=["audio"], min_length=1, max_length=2)
    max_output_tokens: Annotated[int, Field(ge=1)] | Literal["inf"] = "inf"
    audio: Audio = Audio()
    tools: list[_Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | _Function = "auto"
    parallel_tool_calls: bool | None = None
    reasoning: Unused = False

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _mode_or_function(cls, raw: Any, _: Any) -> Any:
        return _mode_or_object("tool_choice", raw, MODES, _Function)


class ResponseSettings(_ReplySettings):
    """What `response.create` changes for one response."""

    conversation: Literal["auto", "none"] = "auto"
    input: list[InputItem] | None = Field(default=None, max_length=MAX_ITEMS)
    metadata: Annotated[dict[Name, Annotated[str, Field(max_length=512)]], Field(max_length=16)] | None = None

    @property
    def is_out_of_band(self) -> bool:
        """Whether the response stays out of the conversation."""
        return self.conversation == "none"

    def ignored(self) -> list[str]:
        """The paths of the fields that were set and have no effect."""
        asks = {"reasoning": self.reasoning, "audio.input": "input" in self.audio.model_fields_set}
        return ignored_fields(asks, "response")


class SessionConfig(_ReplySettings):
    """A session's settings. A copy is made for each change, so a running response keeps its own."""

    IGNORED: ClassVar = {"id", "object", "expires_at"}
    NEUTRAL: ClassVar = _ReplySettings.NEUTRAL | {"include": [[]]}

    type: Literal["realtime", "transcription"] = "realtime"
    truncation: Literal["auto", "disabled"] | Retention = "auto"
    model: str | None = Field(default=None, exclude=True)
    tracing: Unused = False
    _instructs_last: bool = False

    @field_validator("truncation", mode="wrap")
    @classmethod
    def _mode_or_retention(cls, raw: Any, _: Any) -> Any:
        return _mode_or_object("truncation", raw, ("auto", "disabled"), Retention)

    def for_response(self, changes: ResponseSettings) -> Self:
        """Returns the settings of one response."""
        settings = self.updated(changes)
        settings._instructs_last = "instructions" in changes.model_fields_set
        if changes.is_out_of_band:  # it drops nothing for good, so it reads all that fits
            settings.truncation = Retention(retention_ratio=1.0)
        return settings

    @property
    def instructs_last(self) -> bool:
        """Whether the instructions follow the history. One response's own do, so the model heeds them."""
        return self._instructs_last

    def ignored(self, service: Service, has_replies: bool) -> list[str]:
        """The paths of the fields that were set and have no effect."""
        heard, models = self.audio.input, service.model_names
        transcription, detection = heard.transcription or Transcription(), heard.turn_detection
        asks: dict[str, Any] = {
            "model": self.model not in models and self.model,
            "reasoning": self.reasoning,
            "tracing": self.tracing,
            "audio.input.noise_reduction": heard.noise_reduction,
            "audio.input.transcription.model": transcription.model not in models and transcription.model,
            "audio.input.transcription.delay": transcription.delay,
            "audio.input.turn_detection.silence_duration_ms": detection
            and detection.type == "semantic_vad"
            and "silence_duration_ms" in detection.model_fields_set
            and service.smart_turn,
            "audio.input.turn_detection.eagerness": detection
            and "type" in detection.model_fields_set
            and detection.type == "server_vad"
            and detection.eagerness,
        }
        if not has_replies:
            asks |= dict.fromkeys(sorted(self.model_fields_set & _ReplySettings.model_fields.keys()), True)
            asks |= {
                "audio": False,
                "audio.output": "output" in self.audio.model_fields_set,
                "audio.input.turn_detection.idle_timeout_ms": detection and detection.idle_timeout_ms,
            }
        return ignored_fields(asks, "session")

    @property
    def retention(self) -> Retention | None:
        """How a full history is cut back, or None if it may not be."""
        if isinstance(self.truncation, Retention):
            return self.truncation
        return Retention() if self.truncation == "auto" else None

    @property
    def untruncated(self) -> Self:
        """A copy under which no item is dropped."""
        return self.model_copy(update={"truncation": "disabled"})

    @property
    def transcription(self) -> Transcription | None:
        """How turns are transcribed, if they are."""
        return self.audio.input.transcription or (Transcription() if self.type == "transcription" else None)

    @property
    def detection(self) -> TurnDetection | None:
        """How turns are found, unless the client commits them. A transcription session answers none."""
        detection = self.audio.input.turn_detection
        if detection and self.type == "transcription":
            return detection.model_copy(update={"create_response": False, "idle_timeout_ms": None})
        return detection

    @property
    def speaks(self) -> bool:
        """Whether replies are spoken."""
        return "audio" in self.output_modalities

    @property
    def chat_tools(self) -> list[dict[str, Any]] | None:
        """The tools in the engine's format. Raises for any that the engine refuses."""
        return checked_tools([tool.for_chat() for tool in self.tools])

    def options(self, service: Service) -> Options:
        """The engine's options for a reply. Refuses any that the model cannot serve."""
        choice, given = self.tool_choice, {name: getattr(self, name) for name in _OptionFields.model_fields}
        options = service.options(
            **given | {"speech_quality": self.speech_quality or service.config.speech_quality or "live"},
            tools=self.chat_tools,
            tool_choice=choice if isinstance(choice, str) else choice.for_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            voice=self.audio.output.voice if self.speaks else None,
            max_new_tokens=None if self.max_output_tokens == "inf" else self.max_output_tokens,
        )
        service.omni.prompt_options(options)
        return options

    def as_json(self) -> dict[str, Any]:
        """The fields of a `session` object."""
        fields = self.model_dump(exclude_none=True)
        heard = dict.fromkeys(self.audio.input.NULLABLE) | fields["audio"]["input"]
        if self.type == "transcription":
            heard["transcription"] = heard["transcription"] or {}
            return {"object": "realtime.transcription_session", "type": self.type, "audio": {"input": heard}}
        return fields | {"object": "realtime.session", "audio": fields["audio"] | {"input": heard}}


def _mode_or_object(name: str, raw: Any, modes: Collection[str], model: type[Fields]) -> str | Fields:
    """Validates a mode name or an object. A pydantic union would add its type names to error paths."""
    if isinstance(raw, str):
        check_choice(name, raw, modes)
        return raw
    return model.model_validate(raw)
