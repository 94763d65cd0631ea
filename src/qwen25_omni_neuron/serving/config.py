"""What an operator decides about a server. It imports little, so the command's help can show its defaults."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.limits import MAX_PIXELS
from qwen25_omni_neuron.serving.exposure import require_loopback
from qwen25_omni_neuron.validation import check_choice, check_whole

LOG_LEVELS = ("debug", "info", "warning", "error")
LOG_FORMATS = ("text", "json")
TURN_MODEL, NO_TURN_MODEL = "pipecat-ai/smart-turn-v3", "none"
SPEECH_DEFAULTS = ("speech_quality", "max_speech_tokens", "exact_prompt")
_FILTERS = ("top_k", "top_p", "min_p")
SAMPLING_DEFAULTS = ("temperature", *_FILTERS, "repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """The settings of a server. Most are flags of `serve`."""

    compiled: str
    load_options: dict[str, Any] = field(default_factory=dict)  # for `Omni.load`
    served_model_name: str | Sequence[str] | None = None  # None: as the model was named to `compile`
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allow_anonymous: bool = False  # to go without a key beyond loopback
    allowed_folders: tuple[str, ...] | None = ()  # None allows any
    allowed_hosts: tuple[str, ...] | None = ()
    log_level: str = "info"
    log_format: str = "text"

    # For requests that do not set them.
    speech_quality: str | None = None
    max_speech_tokens: int | None = None
    exact_prompt: bool | None = None
    max_new_tokens: int | None = None
    max_pixels: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    max_body_mib: int = 128
    max_queue: int = 64  # requests beyond those that run
    max_wait_seconds: float = 120
    max_voices: int | None = None  # None: as many as there are slots
    max_sessions: int = 64
    idle_seconds: float = 600  # for a session in which nobody speaks or writes
    max_session_seconds: float = 3600
    turn_model: str = TURN_MODEL  # for `semantic_vad`
    decode_workers: int = 3
    decode_seconds: float = 120  # of CPU time
    decode_mib: int = 8192
    stall_seconds: float = 30  # for a client to read, or to send
    drain_seconds: float = 90
    hang_seconds: float = 600  # for one graph call

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("_seconds") and math.isnan(value):  # it passes every check of a range
                message = f"{name} is not a number. Give a number of seconds, or inf for no limit."
                raise InputError(message, code="invalid_option", option=name)
        if self.api_key and self.api_key.isspace():
            raise InputError(
                "The API key is only blank space. Give a key.", code="invalid_option", option="api_key"
            )
        if not self.api_key and not self.allow_anonymous:
            require_loopback(self.host, "Set --api-key or QWEN25_OMNI_API_KEY")
        check_choice("log_level", self.log_level, LOG_LEVELS)
        check_choice("log_format", self.log_format, LOG_FORMATS)
        Options(**self._defaults)
        if self.max_pixels is not None:
            check_whole("max_pixels", self.max_pixels, 1, MAX_PIXELS)

    @property
    def _defaults(self) -> dict[str, Any]:
        """The request options that a server can give another default. None leaves the usual one."""
        return {
            name: getattr(self, name) for name in (*SPEECH_DEFAULTS, *SAMPLING_DEFAULTS, "max_new_tokens")
        }

    def with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        """Adds the server's defaults to a request's options."""
        options = self._defaults | given
        if not options["temperature"]:  # or a greedy request would be warned of options that it never set
            options |= {name: given.get(name) for name in _FILTERS}
        return options

    @property
    def long_decodes(self) -> int:
        """How many media workers may run long jobs. One of several is kept for short jobs."""
        return max(1, self.decode_workers - 1)

    @property
    def model_names(self) -> list[str]:
        """The names in `served_model_name`, in order and without duplicates."""
        names = self.served_model_name or ()
        return [names] if isinstance(names, str) else list(dict.fromkeys(names))
