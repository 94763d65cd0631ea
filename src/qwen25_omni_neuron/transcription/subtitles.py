"""Writes segments as SubRip and WebVTT, in which no text can become a cue or a tag."""

import html
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from icu4py.breakers import CharacterBreaker, LineBreaker
from wcwidth import wcswidth

LINE_COLUMNS = 42
_CONTROLS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
# SubRip has no escapes, so what players read as markup becomes its full-width form.
_SUBRIP_MARKUP = {ord(mark): ord(mark) + 0xFEE0 for mark in "<>{}\\"}


@dataclass(frozen=True)
class Segment:
    """The text of one stretch of sound, with its times in seconds."""

    start: float
    end: float
    text: str


def as_srt(segments: Iterable[Segment]) -> str:
    """Returns the text of a .srt file."""
    plain = (replace(each, text=each.text.translate(_SUBRIP_MARKUP)) for each in segments)
    cues = enumerate(_cues(plain, ","), 1)
    return "".join(f"{number}\n{times}\n{text}\n\n" for number, (times, text) in cues)


def as_vtt(segments: Iterable[Segment]) -> str:
    """Returns the text of a .vtt file."""
    cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(segments, "."))
    return "WEBVTT\n\n" + "".join(cues)


def _cues(segments: Iterable[Segment], point: str) -> list[tuple[str, str]]:
    return [
        (f"{_time(each.start, point)} --> {_time(each.end, point)}", _wrapped(text))
        for each in segments
        if (text := _CONTROLS.sub(" ", each.text).strip())
    ]


def _time(seconds: float, point: str) -> str:
    whole, ms = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{ms:03}"


def _wrapped(text: str) -> str:
    """Fills lines, and breaks them only where Unicode's rules allow."""
    lines = [""]
    for word in LineBreaker(text, "und"):
        for part in CharacterBreaker(word, "und") if _too_wide(word) else [word]:
            if _too_wide(lines[-1] + part) and lines[-1].strip():
                lines.append("")
            lines[-1] += part
    return "\n".join(line.strip() for line in lines)


def _too_wide(text: str) -> bool:
    return wcswidth(text.rstrip()) > LINE_COLUMNS
