"""What to measure, checked before anything is loaded."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from gc import collect

import torch

from qwen25_omni_neuron.backends.catalog import BACKENDS
from qwen25_omni_neuron.components.buckets import CODES_A_SECOND, MAX_SPEECH_TOKENS
from qwen25_omni_neuron.components.settings import SPEECH_COMPONENTS, Settings
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import OPTIONS
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.validation import check_choice, check_number, check_whole

SECTIONS = ("request", "turn", "speech", "vocoder", "decode", "batch", "reply", "host", "buckets", "voices")
MAX_VOICES = 256
EVALUATIONS = {"high": 36, "fast": 9}  # of the DiT, by `speech_quality`
# Trained weights stop by themselves, so these ask for more than the limits allow.
QUESTIONS = tuple(
    f"{topic}: explain them at length." for topic in ("Tides", "Volcanoes", "Comets", "Glaciers")
)


@dataclass(frozen=True, kw_only=True)
class BenchPlan:
    """Which sections to run and how, checked when it is made."""

    only: tuple[str, ...] | None = None
    against_transformers: bool = False
    speech_seconds: float = 9.12  # 38 whole blocks
    evaluations: int | None = None  # None solves the whole speech
    voices: int | None = None
    speech_quality: str = "high"  # of the streamed requests

    def __post_init__(self) -> None:
        for name in self.only or ():
            check_choice("section", name, SECTIONS)
        check_number("speech_seconds", self.speech_seconds, 0.1, (MAX_SPEECH_TOKENS - 1) / CODES_A_SECOND)
        if self.evaluations is not None:
            check_whole("evaluations", self.evaluations, 1, EVALUATIONS["high"])
        if self.voices is not None:
            check_whole("voices", self.voices, 1, MAX_VOICES)
        check_choice("speech_quality", self.speech_quality, OPTIONS["speech_quality"].choices)

    @property
    def named_sections(self) -> set[str]:
        """The sections that were asked for. A build that cannot run one of these is refused."""
        return {*(self.only or ()), *(["voices"] if self.voices else [])}

    def sections(self, settings: Settings) -> set[str]:
        """The sections to run. On a CPU, `buckets` runs only if asked for, because it takes minutes."""
        usual = {
            "vocoder": not settings.vocoder_on_gpu,
            "reply": settings.uses_gpu and self.against_transformers,
            "buckets": settings.uses_neuron or settings.uses_gpu,
            "voices": False,
        }
        return self.named_sections or {name for name in SECTIONS if usual.get(name, True)}

    @property
    def codes(self) -> int:
        """The number of speech codes that fill `speech_seconds`."""
        return round(self.speech_seconds * CODES_A_SECOND)


@dataclass(frozen=True)
class Bench:
    """What each section needs: the plan, a way to open the model, and where to report progress."""

    plan: BenchPlan
    open_model: Callable[[], Model]
    progress: Progress

    @contextmanager
    def model(self) -> Iterator[Model]:
        """Opens the model with nothing loaded. It frees earlier models, as two Thinkers may not fit."""
        _free_memory()
        with closing(self.open_model()) as model:
            yield model
        _free_memory()


def _free_memory() -> None:
    collect()
    torch.cuda.empty_cache()


def device_of(settings: Settings, component: str) -> str:
    """PyTorch's device for a component's baseline: the GPU if ours runs there, and otherwise the CPU."""
    return "cuda" if BACKENDS[settings.backend_of(component)].on_gpu else "cpu"


def default_voice(model: Model) -> str | None:
    """The name of the model's first voice, or None if the build cannot speak."""
    speaks = set(SPEECH_COMPONENTS) <= set(model.settings.components)
    return next(iter(model.weights.voices)) if speaks else None
