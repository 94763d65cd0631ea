"""What `bench` measured, as a table and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from qwen25_omni_neuron.diagnostics.table import table

STAGES = ("inputs", "thinker", "talker", "dit", "vocoder")
_SHARE = "Of the CPU's limit"
_HEADING = """{cpu}, threads: {threads}
{model} on {backend}, TP={tensor_parallel_size}, {dtype}, DiT in {speech_dtype}, vocoder in {vocoder_dtype}"""


@dataclass(frozen=True, kw_only=True)
class Row:
    """One timed piece of work. None is a figure that was not measured. Only the JSON shows the targets."""

    TITLES: ClassVar = ("Work", "Ours", "Baseline", "Speed-up", _SHARE, "SNR")

    work: str
    seconds: float
    baseline_seconds: float | None = None  # transformers; for several at once, one of ours alone
    ratio_target: float | None = None
    share: float | None = None  # of the CPU's limit for this work
    share_target: float | None = None
    snr_db: float | None = None
    snr_target: float | None = None

    @property
    def ratio(self) -> float | None:
        """How many times as fast as the baseline we are."""
        return None if self.baseline_seconds is None else self.baseline_seconds / self.seconds

    @property
    def met(self) -> bool | None:
        """Whether either speed target is met, and the SNR's too. None where the figures cannot tell."""
        speeds = _verdicts((self.ratio, self.ratio_target), (self.share, self.share_target))
        fast = True if True in speeds else False if set(speeds) == {False} else None
        needs = [fast, *_verdicts((self.snr_db, self.snr_target))]
        return False if False in needs else None if None in needs else True

    def _cells(self) -> list[str]:
        figures = map(_figure, ("{:.2f}x", "{:.0%}", "{:.1f} dB"), (self.ratio, self.share, self.snr_db))
        return [self.work, _duration(self.seconds), _duration(self.baseline_seconds), *figures]


@dataclass(frozen=True)
class HostTime:
    """The host's work for one token or one code."""

    TITLES: ClassVar = ("The host's work", "Time", "Against greedy")

    work: str
    seconds: float
    against_greedy: float | None

    def _cells(self) -> list[str]:
        return [self.work, f"{self.seconds * 1000:.3f} ms", _figure("{:.2f}x", self.against_greedy)]


@dataclass(frozen=True)
class BucketTime:
    """One call of a graph: its measured time on `backend`, and its projected time on a trn2."""

    TITLES: ClassVar = ("Graph", "Ran on", "Measured", "Projected for a trn2")

    component: str
    bucket: str
    backend: str
    seconds: float
    projected_trn2_seconds: tuple[float, float] | None  # at best and at worst

    def _cells(self) -> list[str]:
        projected = " to ".join(map(_duration, self.projected_trn2_seconds or [None]))
        return [f"{self.component} {self.bucket}", self.backend, _duration(self.seconds), projected]


@dataclass(frozen=True, kw_only=True)
class Playback:
    """One stream as its listener heard it, in seconds. Its starts count from its arrival."""

    TITLES: ClassVar = ("Stream arrives", "Speech", "First audio", "Gapless start", "Gaps", "Longest gap")

    arrival: float
    speech_seconds: float
    first_audio: float | None  # None: it made no sound
    gapless_start: float | None
    gaps: list[float]

    def _cells(self) -> list[str]:
        times = map(_duration, (self.speech_seconds, self.first_audio, self.gapless_start))
        return [f"{self.arrival:.2f} s", *times, str(len(self.gaps)), _duration(max(self.gaps, default=None))]


@dataclass(frozen=True, kw_only=True)
class TurnTiming:
    """A spoken follow-up and its reply, in seconds."""

    TITLES: ClassVar = ("Spoken turn", "New tokens", "Cached", "First audio", "Reply ready", "Voice to voice")

    clip_seconds: float
    new_tokens: int
    cached_tokens: int
    first_audio: float  # from the reply's start. The other two count from the end of the user's speech.
    ready: float
    voice_to_voice: float

    def _cells(self) -> list[str]:
        times = map(_duration, (self.first_audio, self.ready, self.voice_to_voice))
        return [_duration(self.clip_seconds), str(self.new_tokens), str(self.cached_tokens), *times]


@dataclass(kw_only=True)
class BenchReport:
    """The machine, the build, and what each section measured on them."""

    machine: dict[str, Any]
    settings: dict[str, Any]
    request: dict[str, Any] | None = None
    turn: TurnTiming | None = None
    rows: list[Row] = field(default_factory=list)
    host: list[HostTime] = field(default_factory=list)
    buckets: list[BucketTime] = field(default_factory=list)
    voices: list[Playback] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        """The object that --json prints."""
        rows = [{**asdict(row), "ratio": row.ratio, "met": row.met} for row in self.rows]
        return {**asdict(self), "rows": rows}

    def __str__(self) -> str:
        gpu = self.machine["gpu"]
        heading = (f"{gpu}, beside " if gpu else "") + _HEADING.format(**self.machine, **self.settings)
        hidden = _SHARE if gpu and not any(row.share for row in self.rows) else None
        request = _request_lines(self.request) if self.request else []
        tables = [
            _table(rows, hidden)
            for rows in ([self.turn] if self.turn else [], self.rows, self.host, self.buckets, self.voices)
            if rows
        ]
        return "\n\n".join(filter(None, [heading, "\n".join(request), *tables, "\n".join(self.notes)]))


def _table(rows: Sequence[Any], hidden: str | None) -> str:
    """Lays out rows of one kind, without the column whose title is `hidden`."""
    titles = rows[0].TITLES
    lines = [titles, *(row._cells() for row in rows)]
    return table(
        [[cell for title, cell in zip(titles, line, strict=True) if title != hidden] for line in lines]
    )


def _request_lines(request: dict[str, Any]) -> list[str]:
    timings = request["timings"]
    figures = {
        **{name: _duration(timings.get(name)) for name in (*STAGES, "first_token", "first_audio", "total")},
        "real-time factor": _figure("{:.2f}", request["real_time_factor"]),
        "peak host memory": f"{request['peak_memory_bytes'] / 1e9:.2f} GB",
    }
    title = (
        "One streamed request: {prompt_tokens} tokens in; {text_tokens} tokens and "
        "{speech_seconds:.2f} s of speech out. Its stages overlap."
    )
    return [
        title.format(**request),
        *(f"  {name.replace('_', ' '):<18}{value}" for name, value in figures.items() if value != "-"),
    ]


def _verdicts(*pairs: tuple[float | None, float | None]) -> list[bool | None]:
    return [None if value is None else value >= target for value, target in pairs if target is not None]


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _figure(form: str, value: float | None) -> str:
    return "-" if value is None else form.format(value)
