"""The figures, their targets, and the two ways to print them."""

from dataclasses import asdict, dataclass, field
from typing import Any

STAGES = ("inputs", "thinker", "talker", "dit", "vocoder")


@dataclass(frozen=True, kw_only=True)
class Row:
    """None stands for a figure that was not measured, or a target that does not apply."""

    work: str
    seconds: float
    baseline_seconds: float | None = None  # transformers; for a batch, one request alone
    ratio_target: float | None = None
    share: float | None = None  # of the CPU's limit for this work
    share_target: float | None = None
    snr_db: float | None = None
    snr_target: float | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.baseline_seconds is None else self.baseline_seconds / self.seconds

    @property
    def met(self) -> bool | None:
        """Either speed target will do, and the SNR must hold too. None where the figures cannot tell."""
        speeds = _verdicts((self.ratio, self.ratio_target), (self.share, self.share_target))
        fast = True if True in speeds else False if set(speeds) == {False} else None
        needs = [fast, *_verdicts((self.snr_db, self.snr_target))]
        return False if False in needs else None if None in needs else True

    def cells(self) -> list[str]:
        return [
            self.work,
            _duration(self.seconds),
            _duration(self.baseline_seconds),
            _figure("{:.2f}x", self.ratio, self.ratio_target),
            _figure("{:.0%}", self.share, self.share_target),
            _figure("{:.1f} dB", self.snr_db, self.snr_target),
            {True: "met", False: "MISSED", None: "-"}[self.met],
        ]


@dataclass(kw_only=True)
class Report:
    machine: dict[str, Any]
    settings: dict[str, Any]
    request: dict[str, Any] | None = None
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        rows = [{**asdict(row), "ratio": row.ratio, "met": row.met} for row in self.rows]
        return {**asdict(self), "rows": rows}

    def __str__(self) -> str:
        heading = [
            "{cpu}, threads: {threads}".format(**self.machine),
            "{model} on {backend}, TP={tensor_parallel_size}, {dtype}, Token2Wav in {speech_dtype}".format(
                **self.settings
            ),
        ]
        parts = [heading, _request_lines(self.request) if self.request else [], self._table(), self.notes]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def _table(self) -> list[str]:
        if not self.rows:
            return []
        titles = ["Work", "Ours", "Baseline", "Ratio (target)", "Share (target)", "SNR (target)", "Target"]
        table = [titles, *(row.cells() for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


def _request_lines(request: dict[str, Any]) -> list[str]:
    timings = request["timings"]
    figures = {
        **{name: _duration(timings.get(name)) for name in (*STAGES, "first_token", "first_audio", "total")},
        "real-time factor": _figure("{:.2f}", request["real_time_factor"], None),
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


def _figure(form: str, value: float | None, target: float | None) -> str:
    if value is None:
        return "-"
    return form.format(value) + ("" if target is None else f" ({form.format(target)})")
