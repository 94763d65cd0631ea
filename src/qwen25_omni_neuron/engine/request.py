"""One request. It owns all of its state, so neither the clock nor another request changes its reply."""

import math
import time
from typing import NamedTuple

from qwen25_omni_neuron.components.settings import SPEECH_COMPONENTS
from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.engine.channels import Task
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.outbox import Outbox
from qwen25_omni_neuron.engine.outputs import Reply, count_usage
from qwen25_omni_neuron.engine.prefix_cache import Slot, Slots
from qwen25_omni_neuron.engine.sampling.sampler import Generators
from qwen25_omni_neuron.engine.stages.codes import CodeStage
from qwen25_omni_neuron.engine.stages.embeddings import EmbeddingStage, Encoders, encoders_needed
from qwen25_omni_neuron.engine.stages.mel import MelStage
from qwen25_omni_neuron.engine.stages.text import TextStage
from qwen25_omni_neuron.engine.stages.waveform import OnHost, WaveformStage
from qwen25_omni_neuron.errors import EngineError, OmniError
from qwen25_omni_neuron.inputs.prompt.builder import SPEECH_WARNING
from qwen25_omni_neuron.inputs.types import Prompt


class Speech(NamedTuple):
    codes: CodeStage
    mel: MelStage
    waveform: WaveformStage


class Request:
    def __init__(
        self,
        model: Model,
        prompt: Prompt,
        options: Options,
        encoders: Encoders,
        on_host: OnHost,
        *,
        exact_speech: bool,
        began: float,
        warned: set[str],
    ) -> None:
        """Runs in the caller's thread, and loads the components that it needs.

        `warned` holds what this Omni has said and will not repeat. Only the scheduler's thread touches it.
        """
        self.cancelled = False
        self.outbox = Outbox()
        self._exact_speech = exact_speech
        self._began, self._warned = began, warned
        voice = None if options.voice is None else model.voice(options.voice)
        self._timings: dict[str, float] = {}
        self._lap("inputs")
        model.require("thinker", *encoders_needed(prompt), *(SPEECH_COMPONENTS if voice else ()))
        self._warnings = [*options.warnings, *prompt.warnings]
        generators = Generators.from_seed(options.seed)
        self._embeddings = EmbeddingStage(encoders, prompt)
        self._text = TextStage(model, prompt, options, generators.text)
        self._speech: Speech | None = None
        if voice is not None:
            codes = CodeStage(model, self._text, voice, options, generators.codes)
            mel = MelStage(model, codes, voice, options, generators.noise)
            self._speech = Speech(codes, mel, WaveformStage(model, mel, on_host))
        self._chunk = model.runner("thinker").max_chunk
        self._slot: Slot | None = None
        self._cached_rows = 0
        self._tasks: list[Task] = []
        self._lap("loading")

    def start(self, slots: Slots) -> list[Task]:
        self._lap("queue")
        slot = self._slot = slots.take(self._embeddings.keys, self._chunk)
        self._cached_rows = slot.keys.shape[1]
        self._tasks = [
            Task("encoders", self._embeddings.run(self._cached_rows), needs_slot=True),
            Task("thinker", self._text.run(self._embeddings, slot, self.outbox.add_text), needs_slot=True),
        ]
        if self._speech:
            codes, mel, waveform = self._speech
            outbox = self.outbox

            def has_room(frames: int) -> bool:
                return outbox.has_room(frames * waveform.samples_per_frame)

            self._tasks += [
                Task("talker", codes.run(slot), needs_slot=True),
                Task(
                    "dit",
                    mel.run_whole() if self._exact_speech else mel.run_streaming(has_room),
                    needs_slot=False,
                ),
                Task("vocoder", waveform.run(outbox.add_samples), needs_slot=False),
            ]
        return list(self._tasks)

    @property
    def has_spoken(self) -> bool:
        return "first_audio" in self.outbox.first_times

    def seconds_until_silence(self) -> float:
        return self.outbox.seconds_ahead() if self._speech and not self._exact_speech else math.inf

    def leave_slot(self, slots: Slots) -> None:
        if self._slot is not None:
            slots.give_back(self._slot)
            self._slot = None

    def end(self, error: BaseException | None) -> None:
        if error is not None:
            self.outbox.end(own_copy(error))
        elif not self.cancelled:
            self.outbox.end(self._reply())

    def _lap(self, name: str) -> None:
        self._timings[name] = time.perf_counter() - self._began - sum(self._timings.values())

    def _reply(self) -> Reply:
        text, speech = self._text, self._speech
        assert text.finish_reason is not None
        codes = speech.codes.codes if speech else []
        if speech and not codes:
            self._warnings.append("The reply was too short to speak, so its audio is empty.")
        warnings = [warning for warning in self._warnings if warning not in self._warned]
        self._warned.update({SPEECH_WARNING}.intersection(warnings))
        return Reply(
            text=text.transcript.text,
            token_ids=text.token_ids,
            codes=codes,
            audio=self.outbox.audio() if speech else None,
            sample_rate=SAMPLE_RATE,
            usage=count_usage(text.prompt, self._cached_rows, len(text.token_ids), len(codes)),
            finish_reason=text.finish_reason,
            speech_finish_reason=speech.codes.finish_reason if speech else None,
            warnings=warnings,
            timings={
                **self._timings,
                **{task.stage: task.seconds for task in self._tasks},
                **({"vocoder": speech.waveform.seconds} if speech else {}),
                **{name: moment - self._began for name, moment in self.outbox.first_times.items()},
                "total": time.perf_counter() - self._began,
            },
        )


def own_copy(error: BaseException) -> OmniError:
    """One failure can end several requests, and each is raised in a thread of its own."""
    if isinstance(error, OmniError):
        failure = type(error)(str(error), code=error.code)
        failure.__cause__ = error.__cause__
    else:
        failure = EngineError(f"The request failed: {error!r}")
        failure.__cause__ = error
    return failure
