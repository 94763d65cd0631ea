"""Has transformers and the build speak, and scores both with the build's own transcription."""

from functools import partial

import numpy as np
import torch

from qwen25_omni_neuron.api.omni import Omni
from qwen25_omni_neuron.checkpoint.versions import TRANSFORMERS, TRANSFORMERS_5
from qwen25_omni_neuron.components.vocoder.runner import SAMPLE_RATE
from qwen25_omni_neuron.diagnostics.reference import load_whole_reference
from qwen25_omni_neuron.diagnostics.verify.speech.cases import CASES
from qwen25_omni_neuron.diagnostics.verify.speech.judging import Ear, Judgement, judge_case, judge_reference
from qwen25_omni_neuron.diagnostics.verify.speech.speakers import speak_build, speak_reference
from qwen25_omni_neuron.diagnostics.verify.speech.texts import LANGUAGES, Language
from qwen25_omni_neuron.diagnostics.verify.speech.verdict import Verdict
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.outputs import Samples

CONTEXT_TOKENS = 1024  # holds the long text, in the prompt and in the reply
SHORTEST_SECONDS = 0.1  # less holds no word, and may be too short for the audio encoder
VERSION_5 = (
    f"the reference is transformers {TRANSFORMERS}, which starts the Talker differently from 4.57.6. "
    "If that makes its speech worse, the limits are looser"
)


def check_speech(omni: Omni) -> Verdict:
    """Judges every case, in each language in which the reference is understood."""
    model, ear = omni.engine.model, partial(transcribe, omni)
    if obstacle := _obstacle(model):
        return Verdict(model.settings, obstacle=obstacle)
    judgements = []
    for reference in _judge_references(model, ear):
        judgements.append(reference)
        if reference.not_judged:
            continue
        with model.progress.task(f"Judging {reference.language.name} speech", len(CASES), "cases") as advance:
            for case in CASES:
                judgements.append(judge_case(case, partial(speak_build, omni), ear, reference))
                advance()
    return Verdict(model.settings, judgements, notes=[VERSION_5] if TRANSFORMERS_5 else [])


def transcribe(omni: Omni, sound: Samples, language: Language) -> str:
    """Returns the build's transcript of a sound, or "" if the sound is too short or not finite."""
    if len(sound) < SHORTEST_SECONDS * SAMPLE_RATE or not np.isfinite(sound).all():
        return ""
    return omni.transcribe({"array": sound, "sampling_rate": SAMPLE_RATE}, language=language.code).text


def _obstacle(model: Model) -> str | None:
    """Why this build cannot judge itself, if it cannot. It goes in the report, so it has no path."""
    settings = model.settings
    if "audio" not in settings.components:
        components = ",".join([*settings.components, "audio"])
        return f"the build has no audio encoder to hear with. Compile again with --components {components}"
    if settings.max_model_len < CONTEXT_TOKENS:
        return (
            f"the build's context is too short. Compile again with --max-model-len {CONTEXT_TOKENS} or more"
        )
    return None


def _judge_references(model: Model, ear: Ear) -> list[Judgement]:
    """Judges transformers' speech in each language. It runs on the host, as the build may fill the device."""
    references = []
    with (
        model.progress.task("Judging transformers' speech", len(LANGUAGES), "languages") as advance,
        load_whole_reference(model.weights, "cpu", torch.float32) as whole,
    ):
        for language in LANGUAGES:
            references.append(
                judge_reference(partial(speak_reference, whole, model, language), ear, language)
            )
            advance()
    return references
