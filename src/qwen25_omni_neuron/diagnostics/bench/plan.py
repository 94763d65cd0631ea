"""What to measure, checked before anything is loaded."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from gc import collect

from qwen25_omni_neuron.components.buckets import MAX_SPEECH_TOKENS
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.progress import Progress
from qwen25_omni_neuron.validation import check_choice, check_number, check_whole

SECTIONS = ("request", "speech", "decode", "batch")
CODES_A_SECOND = 50
EVALUATIONS = {"high": 36, "fast": 9}  # of the DiT, by `speech_quality`


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Which sections to run and how, checked when it is made."""

    only: tuple[str, ...] | None = None  # None is all that the build can run
    against_transformers: bool = False
    speech_seconds: float = 9.12  # 38 whole blocks
    evaluations: int | None = None  # None solves the whole speech

    def __post_init__(self) -> None:
        for name in self.only or ():
            check_choice("section", name, SECTIONS)
        check_number("speech_seconds", self.speech_seconds, 0.1, (MAX_SPEECH_TOKENS - 1) / CODES_A_SECOND)
        if self.evaluations is not None:
            check_whole("evaluations", self.evaluations, 1, EVALUATIONS["high"])

    @property
    def codes(self) -> int:
        """The number of speech codes that fill `speech_seconds`."""
        return round(self.speech_seconds * CODES_A_SECOND)


@dataclass(frozen=True)
class Bench:
    """What each section needs: the plan, a way to open the model, and where to report progress."""

    plan: Plan
    open_model: Callable[[], Model]
    progress: Progress

    @contextmanager
    def model(self) -> Iterator[Model]:
        """Opens the model with nothing loaded. Two Thinkers may not fit, so earlier ones are freed first."""
        collect()
        with closing(self.open_model()) as model:
            yield model
        collect()
