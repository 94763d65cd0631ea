"""Runs the engine's own stages for one reply, and records what each of them does."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from qwen25_omni_neuron.components.buckets import CODES_A_SECOND
from qwen25_omni_neuron.components.calls import Call, Until
from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.diagnostics.lower.projection.blank_model import BlankModel
from qwen25_omni_neuron.diagnostics.turn_taking import CLIP_SECONDS, FRAME, VIDEO_SECONDS
from qwen25_omni_neuron.engine import pipelines
from qwen25_omni_neuron.engine.cache.leases import Caches
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.pacing.listener import ChunkWork
from qwen25_omni_neuron.engine.request import Request, Stage
from qwen25_omni_neuron.inputs.types import Pictures, Prompt, Sound, Span

PROMPT_TOKENS, SPEECH_SECONDS = 100, 9
FRAMES_A_SECOND = 100  # of log-mel features. Four make a token.
CHUNK_SECONDS = 2  # the audio encoder's
TEMPLATE_TOKENS = 12  # that the chat template puts around a follow-up's clip


class Wait(NamedTuple):
    """A pause in a trace, until the stage named `stage` has made `calls` calls."""

    stage: str
    calls: int


@dataclass
class StageTrace:
    """One stage's calls, waits, chunks of audio and changes to the `SpeechProgress`.

    A host call's item is the seconds that it vocodes.
    """

    needs_slot: bool
    actions: list[Call | Wait | Tensor | dict[str, int]] = field(default_factory=list)

    @property
    def calls(self) -> list[Call]:
        """Its calls, in order."""
        return [each for each in self.actions if isinstance(each, Call)]

    @property
    def buckets(self) -> list[str]:
        """The bucket that each device call uses when it is not batched with others."""
        return [cast(Any, each.runner).bucket([each.item]) for each in self.calls]


@dataclass(frozen=True)
class ReplyTrace:
    """One recorded reply: a `StageTrace` for each of its stages, in the pipeline's order."""

    stages: dict[str, StageTrace]
    quality: str
    reply_tokens: int  # that are spoken
    plan: Callable[[int], Iterator[ChunkWork]] | None = None  # its listener's

    @property
    def streamed(self) -> bool:
        """Whether it has a listener."""
        return self.plan is not None


def record(model: BlankModel, quality: str, reply_tokens: int, streamed: bool = True) -> ReplyTrace:
    """Records a reply of `SPEECH_SECONDS`. Later stages run first, so each `Wait` is as short as can be."""
    return _record(model, _prompt(PROMPT_TOKENS), _spoken(quality, reply_tokens), streamed=streamed)


def record_turn(model: BlankModel, reply_tokens: int, with_camera: bool = False) -> ReplyTrace | None:
    """Records the `live` reply to a spoken follow-up, or returns None if the build cannot give one.

    The cache has an earlier exchange, and what the server prefills while the user speaks. That is all but
    the last chunk of sound, and the last pair of frames. The exchange is `PROMPT_TOKENS` plus `reply_tokens`
    long, the turn's loudness is steady, and the camera gives a pair of frames of 140 tokens each second.
    """
    seconds, pair = (VIDEO_SECONDS, picture(model, *FRAME)) if with_camera else (CLIP_SECONDS, None)
    media: list[Span | None] = []
    for start in range(0, seconds, CHUNK_SECONDS):
        length = min(CHUNK_SECONDS, seconds - start)
        media += [*[pair] * (length * with_camera), sound(model, length)]
    before = PROMPT_TOKENS + reply_tokens
    prompt = _prompt(before, *media, after=TEMPLATE_TOKENS)
    if None in media or len(prompt) + reply_tokens >= model.settings.max_model_len:
        return None
    caches, options = Caches(model.settings), _spoken("live", reply_tokens)
    pipelines.prefill(
        early := _turn(), cast(Model, model), _prompt(before, *media[: -1 - with_camera]), options
    )
    _run_stages(early, caches)
    pipelines.chat(request := _turn(), cast(Model, model), prompt, options, exact_speech=False)
    return _recording(request, options, caches)


def record_text(
    model: BlankModel, prompt_tokens: int, reply_tokens: int, media: Span | None = None
) -> ReplyTrace | None:
    """Records a reply that is not spoken, or returns None if the context is too short for it."""
    prompt = _prompt(prompt_tokens, media)
    if len(prompt) + reply_tokens > model.settings.max_model_len:
        return None
    return _record(model, prompt, Options(max_new_tokens=reply_tokens))


def sound(model: BlankModel, seconds: int) -> Span | None:
    """A clip at the start of a prompt, or None if the device has no audio encoder."""
    if not model.has("audio"):
        return None
    features = torch.zeros(seconds * FRAMES_A_SECOND, model.config.of("audio").num_mel_bins)
    return Span("audio", Sound(features), torch.arange(len(features) // 4))


def picture(model: BlankModel, width: int, height: int) -> Span | None:
    """A picture at the start of a prompt, or None if no graph on the device takes it whole."""
    config = model.config.vision
    merge = config.spatial_merge_size
    rows, columns = (round(pixels / config.patch_size / merge) * merge for pixels in (height, width))
    if not model.has("vision") or config.padded_patches(rows, columns) > max(model.settings.buckets.vision):
        return None
    patches = torch.zeros(rows * columns, config.patch_values)
    return Span("image", Pictures(patches, (1, rows, columns)), torch.arange(len(patches) // merge**2))


def _prompt(before: int, *media: Span | None, after: int = 0) -> Prompt:
    """A prompt of `before` text tokens, then the media's tokens, then `after` text tokens."""
    spans, tokens = [], before
    for span in filter(None, media):
        spans.append(replace(span, rows=tokens + span.rows))
        tokens += len(span.rows)
    positions = torch.arange(tokens + after).expand(3, -1)
    return Prompt(torch.zeros(tokens + after, dtype=torch.int64), positions, tuple(spans), ())


def _turn() -> Request:
    return Request(lambda _: None, session="call")


def _spoken(quality: str, reply_tokens: int) -> Options:
    return Options(
        voice="blank",
        max_new_tokens=reply_tokens + 1,  # the last token, which ends a reply, is not spoken
        max_speech_tokens=SPEECH_SECONDS * CODES_A_SECOND + 1,
        speech_temperature=0,  # so that no draw ends the speech
        speech_quality=quality,
    )


def _record(model: BlankModel, prompt: Prompt, options: Options, streamed: bool = False) -> ReplyTrace:
    request = Request(lambda _: None)
    pipelines.chat(request, cast(Model, model), prompt, options, exact_speech=not streamed)
    return _recording(request, options, Caches(model.settings))


def _recording(request: Request, options: Options, caches: Caches) -> ReplyTrace:
    stages, plan = _run_stages(request, caches), request.listener.plan if request.listener else None
    return ReplyTrace(stages, options.speech_quality, request.progress.opening_tokens, plan)


def _run_stages(request: Request, caches: Caches) -> dict[str, StageTrace]:
    request.leases = caches.lease(request.claims) or {}
    request.cached_rows = request.leases["thinker"].cached
    stages = {stage.name: StageTrace(stage.needs_slot) for stage in request.stages}

    def resume(stage: Stage, result: Any) -> None:
        stage.waits_for, before = None, vars(request.progress).copy()
        try:
            stage.waits_for = stage.steps.send(result)
        except StopIteration:
            request.stages.remove(stage)
        if changes := {
            name: value for name, value in vars(request.progress).items() if value != before[name]
        }:
            stages[stage.name].actions.append(changes)
        stages[stage.name].actions += request.audio
        request.samples_read += sum(map(len, request.audio))
        request.audio.clear()

    latest = None  # the call that ended last, which is what a stage that now goes on was waiting for
    while request.stages:
        for stage in list(request.stages):
            while isinstance(stage.waits_for, Until) and stage.waits_for.condition():
                if latest and latest.stage != stage.name:
                    stages[stage.name].actions.append(latest)
                resume(stage, None)
        for stage in [each for each in request.stages if isinstance(each.waits_for, Call)][-1:]:
            call, result = _run(cast(Call, stage.waits_for))
            stages[stage.name].actions.append(call)
            latest = Wait(stage.name, len(stages[stage.name].calls))
            resume(stage, result)
    caches.give_back(request.leases)
    return stages


def _run(call: Call) -> tuple[Call, Any]:
    """Returns the call as it is recorded, and its result."""
    runner: Any = call.runner
    if not runner.on_host:
        return call, runner.run([call.item])[0]
    runner.samples_made = 0
    (result,) = runner.run([call.item])
    return Call(runner, runner.samples_made / SAMPLE_RATE), result
