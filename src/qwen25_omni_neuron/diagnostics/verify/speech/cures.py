"""Finds the setting that avoids a case whose speech is worse than the reference's."""

from collections.abc import Sequence

from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.diagnostics.verify.speech.cases import BASELINE, QUALITY_CASES, SpeechCase
from qwen25_omni_neuron.diagnostics.verify.speech.judging import Judgement

NO_CURE = "No setting is known to avoid it."
_BY_KIND = {
    "text-to-speech": "Ask for the text in a chat with a voice, and do not use text to speech.",
    "long-reply": "Keep a spoken reply to one passage: set max_new_tokens to 80.",
    "persona": "Give no system message with a voice.",
    "tools": "Give no tools with a voice.",
}


def cure_for(worse: Judgement, judgements: Sequence[Judgement], settings: Settings) -> str:
    """Returns advice in a sentence. It recommends a quality or a way of speaking only if that passed."""
    assert worse.case is not None
    is_shared = any(
        (each.case, each.language, each.status) == (BASELINE, worse.language, "worse") for each in judgements
    )
    precision = _wider_precision(settings)
    if is_shared and precision:
        return precision
    if worse.case.kind != "chat":
        return NO_CURE if is_shared else _BY_KIND[worse.case.kind]
    passed = [
        case
        for case in QUALITY_CASES
        if {each.status for each in judgements if each.case == case} == {"passed"}
    ]
    return _nearest(worse.case, passed) or precision or NO_CURE


def _wider_precision(settings: Settings) -> str | None:
    """Advises float32 where it is not used yet: first for Token2Wav, where it costs far less."""
    if settings.speech_dtype == "float32":
        return None if settings.dtype == "float32" else "Compile with --dtype float32, and verify again."
    then = "" if settings.dtype == "float32" else " If that fails too, add --dtype float32."
    return f"Compile with --speech-dtype float32, and verify again.{then}"


def _nearest(worse: SpeechCase, passed: Sequence[SpeechCase]) -> str | None:
    """Says which options give the closest case that passed, preferring to keep streamed or whole as it is."""
    if not passed:
        return None
    best = min(passed, key=lambda case: (case.streamed != worse.streamed, case.quality != worse.quality))
    steps = [f"set speech_quality to {best.quality}"] if best.quality != worse.quality else []
    if best.streamed != worse.streamed:
        steps.append("stream the speech" if best.streamed else "take the speech whole (exact_speech=True)")
    advice = " and ".join(steps)
    return f"{advice[0].upper()}{advice[1:]}."
