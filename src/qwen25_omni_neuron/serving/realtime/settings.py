"""What a client can set for its session, or for one response."""

from collections.abc import Container
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from qwen25_omni_neuron.engine.json_options import MAX_TOOLS, MODES, checked_tools
from qwen25_omni_neuron.engine.options import DEFAULT_VOICE, Options
from qwen25_omni_neuron.serving.chat.ignored import ignored_fields
from qwen25_omni_neuron.serving.config import SPEECH_DEFAULTS
from qwen25_omni_neuron.serving.http.errors import unsupported
from qwen25_omni_neuron.serving.realtime.formats import FORMATS, Format
from qwen25_omni_neuron.serving.service import Service
from qwen25_omni_neuron.transcription.languages import language_name
from qwen25_omni_neuron.validation import check_choice

MAX_CHARACTERS = 2**19  # far more than the largest context holds
MAX_WAIT_MS = 10_000
SILENCE_MS = {"high": 300, "auto": 500, "medium": 500, "low": 1000}  # by eagerness

Text = Annotated[str, StringConstraints(max_length=MAX_CHARACTERS)]
Name = Annotated[str, StringConstraints(min_length=1, max_length=128)]
Unused = Annotated[bool, BeforeValidator(bool), Field(exclude=True)]  # whether a field that we ignore is set


class Fields(BaseModel):
    """An object in an event. A null stands for the default, and an unknown field is refused."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    IGNORED: ClassVar[set[str]] = set()  # labels, which ask for nothing
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}  # features that we lack, and the values that ask for nothing
    NULLABLE: ClassVar[set[str]] = set()  # null turns these off
    MOVED: ClassVar[dict[str, str]] = {}  # what to write for the beta protocol's fields
    FORM: ClassVar[str] = "an object"

    @model_validator(mode="before")
    @classmethod
    def _given(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            raise PydanticCustomError("object", "Input should be {form}", {"form": cls.FORM})
        for name in raw.keys() & cls.MOVED.keys():
            raise unsupported(name, f"That is the beta protocol's name. Use {cls.MOVED[name]}")
        given = {name: value for name, value in raw.items() if value is not None or name in cls.NULLABLE}
        for name in given.keys() & cls.NEUTRAL.keys():
            if given[name] not in cls.NEUTRAL[name]:
                raise unsupported(name)
        return {name: value for name, value in given.items() if name not in {*cls.IGNORED, *cls.NEUTRAL}}

    def updated(self, changes: "Fields") -> Self:
        """Returns a copy with the fields that were set in `changes`."""
        names = changes.model_fields_set & type(self).model_fields.keys()
        new = {name: getattr(changes, name) for name in names}
        merged = {
            name: getattr(self, name).updated(new[name]) for name in names & {"audio", "input", "output"}
        }
        return self.model_copy(update=new | merged)


class _FormatChoice(Fields):
    FORM: ClassVar = 'an object such as {"type": "audio/pcm"}'

    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None

    @model_validator(mode="after")
    def _has_its_rate(self) -> Self:
        if self.rate not in (None, rate := FORMATS[self.type].rate):
            raise unsupported("rate", f"{self.type} is always {rate:,} Hz, so resample the sound")
        self.rate = rate if self.type == "audio/pcm" else None
        return self


class TurnDetection(Fields):
    """When the user's turn begins and ends. `semantic_vad` only chooses the silence by `eagerness`."""

    NEUTRAL: ClassVar = {"idle_timeout_ms": []}

    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=MAX_WAIT_MS)
    silence_duration_ms: int = Field(default=SILENCE_MS["auto"], ge=0, le=MAX_WAIT_MS)
    eagerness: Literal["low", "medium", "high", "auto"] | None = None
    create_response: bool = True
    interrupt_response: bool = True

    @model_validator(mode="after")
    def _follows_eagerness(self) -> Self:
        if self.eagerness and "silence_duration_ms" not in self.model_fields_set:
            self.silence_duration_ms = SILENCE_MS[self.eagerness]
        return self


class Transcription(Fields):
    """How the user's words are transcribed. Whatever `model` names, this server's model does it."""

    NEUTRAL: ClassVar = {"keywords": [[]], "languages": [[]]}

    model: Name | None = None
    delay: Unused = False
    language: str = Field(default="", max_length=64)
    prompt: str = Field(default="", max_length=2000)

    @field_validator("language")
    @classmethod
    def _is_known(cls, language: str) -> str:
        language_name(language)
        return language


class _Sound(Fields):
    format: _FormatChoice = _FormatChoice()

    @property
    def wire_format(self) -> Format:
        return FORMATS[self.format.type]


class _Input(_Sound):
    NULLABLE: ClassVar = {"transcription", "turn_detection"}

    noise_reduction: Unused = False
    transcription: Transcription | None = None
    turn_detection: TurnDetection | None = TurnDetection()


class _Output(_Sound):
    NEUTRAL: ClassVar = {"speed": [1]}

    voice: Name = DEFAULT_VOICE

    @field_validator("voice", mode="before")
    @classmethod
    def _named(cls, voice: Any) -> Any:
        return voice.get("id") if isinstance(voice, dict) else voice


class _Audio(Fields):
    input: _Input = _Input()
    output: _Output = _Output()


class _Function(Fields):
    """A function that `tool_choice` names."""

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
        """The same in the shape of a chat request."""
        return {"type": self.type, "function": {name: value for name, value in self if name != "type"}}


class _Tool(_Function):
    """A function that the model may call. `Options` checks the rest."""

    description: Text | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _ReplySettings(Fields):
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
    NULLABLE: ClassVar = {*SPEECH_DEFAULTS, "seed", "temperature", "speech_temperature"}

    instructions: Text = ""
    output_modalities: list[Literal["text", "audio"]] = Field(default=["audio"], min_length=1, max_length=2)
    max_output_tokens: Annotated[int, Field(ge=1)] | Literal["inf"] = "inf"
    audio: _Audio = _Audio()
    tools: list[_Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | _Function = "auto"
    parallel_tool_calls: bool | None = None
    reasoning: Unused = False
    # These are ours. `Options` checks their values.
    seed: int | None = None
    temperature: float | None = None
    speech_temperature: float | None = None
    speech_quality: str | None = None
    max_speech_tokens: int | None = None
    exact_prompt: bool | None = None
    cache_salt: str | None = None

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _mode_or_function(cls, raw: Any, _: Any) -> Any:
        # A union would put the names of its members into the path that an error names.
        if isinstance(raw, str):
            check_choice("tool_choice", raw, MODES)
            return raw
        return _Function.model_validate(raw)


class ResponseSettings(_ReplySettings):
    """What `response.create` changes for one response."""

    NEUTRAL: ClassVar = _ReplySettings.NEUTRAL | {"conversation": ["auto"], "input": []}

    metadata: Annotated[dict[Name, Annotated[str, Field(max_length=512)]], Field(max_length=16)] | None = None

    def ignored(self) -> list[str]:
        """The paths of the fields that were set and have no effect."""
        asks = {"reasoning": self.reasoning, "audio.input": "input" in self.audio.model_fields_set}
        return ignored_fields(asks, "response")


class Settings(_ReplySettings):
    """A session's settings. A copy is made for each change, so a running response keeps its own."""

    IGNORED: ClassVar = {"id", "object", "expires_at"}
    NEUTRAL: ClassVar = _ReplySettings.NEUTRAL | {"include": [[]], "truncation": ["auto"]}

    type: Literal["realtime"] = "realtime"
    model: str | None = Field(default=None, exclude=True)
    tracing: Unused = False
    _instructs_last: bool = False

    def for_response(self, changes: ResponseSettings) -> Self:
        """Returns the settings of one response."""
        settings = self.updated(changes)
        settings._instructs_last = "instructions" in changes.model_fields_set
        return settings

    @property
    def instructs_last(self) -> bool:
        """Whether the instructions are for one response. Those come last, where the model heeds them."""
        return self._instructs_last

    def ignored(self, models: Container[str]) -> list[str]:
        """The paths of the fields that were set and have no effect. `models` are the served names."""
        heard = self.audio.input
        transcription, detection = heard.transcription or Transcription(), heard.turn_detection
        asks = {
            "model": self.model not in models and self.model,
            "reasoning": self.reasoning,
            "tracing": self.tracing,
            "audio.input.noise_reduction": heard.noise_reduction,
            "audio.input.transcription.model": transcription.model not in models and transcription.model,
            "audio.input.transcription.delay": transcription.delay,
            "audio.input.turn_detection.type": detection and detection.type == "semantic_vad",
        }
        return ignored_fields(asks, "session")

    @property
    def speaks(self) -> bool:
        """Whether replies are spoken."""
        return "audio" in self.output_modalities

    @property
    def chat_tools(self) -> list[dict[str, Any]] | None:
        """The tools as the engine takes them. Refuses any that it does not."""
        return checked_tools([tool.for_chat() for tool in self.tools])

    def options(self, service: Service) -> Options:
        """The engine's options for a reply. Refuses any that the model cannot serve."""
        choice = self.tool_choice
        options = service.options(
            tools=self.chat_tools,
            tool_choice=choice if isinstance(choice, str) else choice.for_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            voice=self.audio.output.voice if self.speaks else None,
            max_new_tokens=None if self.max_output_tokens == "inf" else self.max_output_tokens,
            speech_quality=self.speech_quality or service.config.speech_quality or "live",
            exact_prompt=self.exact_prompt,
            cache_salt=self.cache_salt,
            **self.model_dump(include={"seed", "temperature", "speech_temperature", "max_speech_tokens"}),
        )
        service.omni.prompt_options(options)
        return options

    def as_json(self) -> dict[str, Any]:
        """The fields of a `session` object."""
        fields = self.model_dump(exclude_none=True)
        fields["audio"]["input"] = dict.fromkeys(_Input.NULLABLE) | fields["audio"]["input"]
        return fields
