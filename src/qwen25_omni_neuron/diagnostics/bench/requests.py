"""Times whole requests: one that streams speech, and four at once against one alone."""

from collections.abc import Sequence
from typing import Any

from qwen25_omni_neuron.api.omni import Omni
from qwen25_omni_neuron.diagnostics.bench.machine import peak_memory, timed
from qwen25_omni_neuron.diagnostics.bench.plan import QUESTIONS, Bench, BenchPlan, default_voice
from qwen25_omni_neuron.diagnostics.bench.report import BenchReport, Row
from qwen25_omni_neuron.engine.outputs import Reply

WARM_UP_QUESTIONS = tuple(f"Describe {topic} at length." for topic in ("bees", "rivers", "owls", "clouds"))
SPOKEN_TOKENS = 32
BATCH_TOKENS = 64
WARM_UP_TOKENS = 4
WARM_UP_CODES = 25
BATCH_TARGET = 3.0


def measure_request(bench: Bench, report: BenchReport) -> None:
    """Times each stage of one streamed request, which is spoken if the build can speak."""
    with bench.model() as model, Omni(model) as omni:
        options = spoken_options(bench.plan, default_voice(model))
        warm_up(omni, options)
        bench.progress.say("Timing one streamed request ...")
        (reply,) = _ask(omni, QUESTIONS[:1], **options)
        speech_seconds = 0.0 if reply.audio is None else len(reply.audio) / reply.sample_rate
        report.request = {
            "prompt_tokens": reply.usage.prompt_tokens,
            "cached_tokens": reply.usage.prompt_tokens_details.cached_tokens,
            "text_tokens": len(reply.token_ids),
            "speech_seconds": speech_seconds,
            "timings": reply.timings,
            "real_time_factor": reply.timings["total"] / speech_seconds if speech_seconds else None,
            "peak_memory_bytes": peak_memory(),
        }


def measure_batch(bench: Bench, report: BenchReport) -> None:
    """Adds a row that compares the tokens a second of four requests at once with those of one."""

    def seconds_a_token(omni: Omni, questions: Sequence[str]) -> float:
        replies, seconds = timed(lambda: _ask(omni, questions, max_new_tokens=BATCH_TOKENS))
        return seconds / sum(len(reply.token_ids) for reply in replies)

    with bench.model() as model, Omni(model) as omni:
        for questions in (WARM_UP_QUESTIONS[:1], WARM_UP_QUESTIONS):
            _ask(omni, questions, max_new_tokens=WARM_UP_TOKENS)
        bench.progress.say("Timing one request, then four at once ...")
        one, four = seconds_a_token(omni, QUESTIONS[:1]), seconds_a_token(omni, QUESTIONS)
    report.rows.append(
        Row(work="Four requests against one", seconds=four, baseline_seconds=one, ratio_target=BATCH_TARGET)
    )
    report.notes.append(
        f"Four requests make {1 / four:.1f} tokens a second, and one makes {1 / one:.1f}. Their row gives "
        f"the time for a token, in replies of up to {BATCH_TOKENS}, prefill included."
    )
    if model.settings.max_num_seqs < len(QUESTIONS):
        report.notes.append(f"--max-num-seqs is {model.settings.max_num_seqs}, so some of the four waited.")


def spoken_options(plan: BenchPlan, voice: str | None) -> dict[str, Any]:
    """The options of a streamed request."""
    return {
        "voice": voice,
        "max_new_tokens": SPOKEN_TOKENS,
        "max_speech_tokens": plan.codes + 1,  # the last code is dropped
        "speech_quality": plan.speech_quality,
    }


def warm_up(omni: Omni, options: dict[str, Any]) -> None:
    """Runs a short request that loads all that these options need."""
    codes = min(WARM_UP_CODES, options["max_speech_tokens"])
    short = {"max_new_tokens": WARM_UP_TOKENS, "max_speech_tokens": codes, "speech_quality": "fast"}
    _ask(omni, WARM_UP_QUESTIONS[:1], **options | short)


def _ask(omni: Omni, questions: Sequence[str], **options: Any) -> list[Reply]:
    """Returns a reply to each question. All are submitted first, so that they run concurrently."""
    streams = [omni.stream([{"role": "user", "content": text}], seed=0, **options) for text in questions]
    return [event for stream in streams for event in stream if isinstance(event, Reply)]
