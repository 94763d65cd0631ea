"""What the checks find, and how it is shown."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

from qwen25_omni_neuron.diagnostics.table import table


@dataclass(frozen=True)
class Finding:
    """The outcome of one check, with the cure if something is wrong."""

    check: str
    status: Literal["ok", "warning", "problem"]  # a problem stops a run, and a warning may
    detail: str
    cure: str | None = None


Findings = Iterator[Finding]


@dataclass(frozen=True)
class DoctorReport:
    """All that `doctor` found."""

    findings: list[Finding]

    @property
    def problems(self) -> int:
        """How many findings would stop a run."""
        return sum(finding.status == "problem" for finding in self.findings)

    def as_json(self) -> dict[str, Any]:
        """The object that --json prints."""
        return {"ok": not self.problems, "findings": [asdict(finding) for finding in self.findings]}

    def __str__(self) -> str:
        rows = []
        for finding in self.findings:
            rows.append([finding.status, finding.check, finding.detail])
            rows += [["", "", f"-> {finding.cure}"]] if finding.cure else []
        return f"{table(rows)}\n\n{self.problems or 'No'} problem{'' if self.problems == 1 else 's'}."
