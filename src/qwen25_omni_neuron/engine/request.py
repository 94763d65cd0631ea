"""One request. It owns all of its state, so neither the clock nor another request changes its reply."""

import queue
import time
from typing import Any

import torch

from qwen25_omni_neuron.checkpoint.settings import SPEECH_COMPONENTS
from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.engine.events import CompletionTokensDetails, PromptTokensDetails, Reply, Usage
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.sampling import Generators
from qwen25_omni_neuron.engine.slots import Slots
from qwen25_omni_neuron.engine.stages.codes import CodeStage
from qwen25_omni_neuron.engine.stages.text import TextStage, encoder_of
from qwen25_omni_neuron.engine.stages.waveform import OnHost, WaveformStage
from qwen25_omni_neuron.engine.tasks import Task
from qwen25_omni_neuron.errors import EngineError, OmniError


class Request:
    def __init__(self, model: Model, messages: Any, options: Options, on_host: OnHost) -> None:
        """Runs in the caller's thread: reads the media, and loads the components that it needs."""
        self.cancelled = False
        self.events: queue.SimpleQueue[Reply | OmniError] = queue.SimpleQueue()
        self._began = time.perf_counter()
        voice = None if options.voice is None else model.voice(options.voice)
        prompt = model.prompts.build(
            messages,
            use_audio_in_video=options.use_audio_in_video,
            speaking=voice is not None,
            max_new_tokens=options.max_new_tokens,
        )
        self._timings = {"inputs": self._elapsed()}
        encoders = [encoder_of(span) for span in prompt.spans]
        model.require("thinker", *encoders, *(SPEECH_COMPONENTS if voice else ()))
        self._warnings = [*options.warnings, *prompt.warnings]
        generators = Generators.from_seed(options.seed)
        self._text = TextStage(model, prompt, options, generators.text)
        self._speech: tuple[CodeStage, WaveformStage] | None = None
        if voice is not None:
            codes = CodeStage(model, self._text, voice, options, generators.codes)
            self._speech = codes, WaveformStage(model, codes, voice, generators.noise, on_host)
        self._timings["loading"] = self._elapsed() - self._timings["inputs"]
        self._slot: int | None = None
        self._tasks: list[Task] = []

    def start(self, slots: Slots) -> list[Task]:
        self._slot = slots.take()
        self._tasks = [
            Task("encoders", self._text.encode(), needs_slot=True),
            Task("thinker", self._text.think(self._slot, self._on_token), needs_slot=True),
        ]
        if self._speech:
            codes, waveform = self._speech
            self._tasks.append(Task("talker", codes.talk(self._slot), needs_slot=True))
            self._tasks.append(Task("dit", waveform.run(), needs_slot=False))
        return list(self._tasks)

    def leave_slot(self, slots: Slots) -> None:
        if self._slot is not None:
            slots.give_back(self._slot)
            self._slot = None

    def end(self, error: BaseException | None) -> None:
        if error is not None:
            known = isinstance(error, OmniError)
            failure = (
                type(error)(str(error), code=error.code)
                if isinstance(error, OmniError)
                else EngineError(f"The request failed: {error!r}")
            )
            failure.__cause__ = error.__cause__ if known else error
            self.events.put(failure)
        elif not self.cancelled:
            self.events.put(self._reply())

    def _on_token(self, text: str) -> None:
        self._timings.setdefault("first_token", self._elapsed())

    def _elapsed(self) -> float:
        return time.perf_counter() - self._began

    def _reply(self) -> Reply:
        assert self._text.finish_reason is not None
        codes, audio, speech_finish_reason = [], None, None
        timings = {**self._timings, **{task.stage: task.seconds for task in self._tasks}}
        if self._speech:
            talker, waveform = self._speech
            codes, speech_finish_reason = talker.codes, talker.finish_reason
            audio = torch.cat([torch.empty(0), *waveform.samples]).numpy()
            timings["vocoder"] = waveform.vocoder_seconds
            if not codes:
                self._warnings.append("The reply was too short to speak, so its audio is empty.")
        return Reply(
            text=self._text.transcript.text,
            token_ids=self._text.token_ids,
            codes=codes,
            audio=audio,
            sample_rate=SAMPLE_RATE,
            usage=self._usage(len(codes)),
            finish_reason=self._text.finish_reason,
            speech_finish_reason=speech_finish_reason,
            warnings=self._warnings,
            timings={**timings, "total": self._elapsed()},
        )

    def _usage(self, codes: int) -> Usage:
        prompt, text = self._text.prompt, len(self._text.token_ids)
        audio, image, video = prompt.count("audio"), prompt.count("image"), prompt.count("video")
        return Usage(
            prompt_tokens=len(prompt),
            completion_tokens=text + codes,
            total_tokens=len(prompt) + text + codes,
            prompt_tokens_details=PromptTokensDetails(
                text_tokens=len(prompt) - audio - image - video,
                audio_tokens=audio,
                image_tokens=image,
                video_tokens=video,
                cached_tokens=0,
            ),
            completion_tokens_details=CompletionTokensDetails(text_tokens=text, audio_tokens=codes),
        )
