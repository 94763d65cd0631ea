"""A transcript in each of OpenAI's response formats."""

import zlib
from dataclasses import replace
from statistics import fmean
from typing import Any, Unpack

from qwen25_omni_neuron.engine.outputs import Reply
from qwen25_omni_neuron.inputs.audio.reading import SAMPLE_RATE
from qwen25_omni_neuron.transcription.pieces import Piece
from qwen25_omni_neuron.transcription.task import Task, TranscriptionOptions, checked_task
from qwen25_omni_neuron.transcription.transcript import Transcript


def task_for(response_format: str, **options: Unpack[TranscriptionOptions]) -> Task:
    """Makes the task whose transcript suits a format. Only subtitles change what the model hears."""
    options["subtitles"] = response_format in ("srt", "vtt")
    return replace(checked_task(**options), logprobs=response_format == "verbose_json")


def formatted(transcript: Transcript, response_format: str) -> str | dict[str, Any]:
    """Returns the text of `text`, `srt` or `vtt`, or the object of `json` or `verbose_json`."""
    match response_format:
        case "text":
            return transcript.text
        case "srt":
            return transcript.srt()
        case "vtt":
            return transcript.vtt()
        case "verbose_json":
            return _as_verbose_json(transcript)
    return as_json(transcript)


def as_json(transcript: Transcript) -> dict[str, Any]:
    """Returns OpenAI's body, with `cut` if any piece was cut, and any `warnings`."""
    usages = [reply.usage for reply in transcript.replies.values()]
    read = sum(usage.prompt_tokens for usage in usages)
    heard = sum(usage.prompt_tokens_details.audio_tokens for usage in usages)
    written = sum(usage.completion_tokens for usage in usages)
    usage = {
        "type": "tokens",
        "input_tokens": read,
        "input_token_details": {"audio_tokens": heard, "text_tokens": read - heard},
        "output_tokens": written,
        "total_tokens": read + written,
    }
    body: dict[str, Any] = {"text": transcript.text, "usage": usage}
    if transcript.cut:
        body["cut"] = [{"start": piece.start, "end": piece.end} for piece in transcript.cut]
    if transcript.warnings:
        body["warnings"] = transcript.warnings
    return body


def _as_verbose_json(transcript: Transcript) -> dict[str, Any]:
    task = transcript.recording.task
    return as_json(transcript) | {
        "task": "translate" if task.translate else "transcribe",
        "language": "english" if task.translate else task.language.lower() or "unknown",
        "duration": transcript.duration,
        "usage": {"type": "duration", "seconds": transcript.duration},
        "segments": [_segment(index, *pair, task) for index, pair in enumerate(transcript.written)],
    }


def _segment(index: int, piece: Piece, reply: Reply, task: Task) -> dict[str, Any]:
    text = reply.text.strip()
    return {
        "id": index,
        "seek": piece.first * 100 // SAMPLE_RATE,
        "start": piece.start,
        "end": piece.end,
        "text": text,
        "tokens": reply.token_ids,
        "temperature": task.temperature,
        "avg_logprob": fmean(token.logprob for token in reply.logprobs or ()),
        "compression_ratio": len(text.encode()) / len(zlib.compress(text.encode())),
        "no_speech_prob": 0.0,  # required, but the model has no such figure. 0 makes no client drop text.
    }
