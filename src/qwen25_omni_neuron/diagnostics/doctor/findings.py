"""What the checks find, and how it is shown."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "problem"]  # a problem stops a run, and a warning may
    detail: str
    cure: str | None = None


Findings = Iterator[Finding]


@dataclass(frozen=True)
class Report:
    findings: list[Finding]

    @property
    def problems(self) -> int:
        return sum(finding.status == "problem" for finding in self.findings)

    def as_json(self) -> dict[str, Any]:
        return {"ok": not self.problems, "findings": [asdict(finding) for finding in self.findings]}

    def __str__(self) -> str:
        width = max(len(finding.check) for finding in self.findings)
        lines = []
        for finding in self.findings:
            lines.append(f"{finding.status:<8} {finding.check:<{width}}  {finding.detail}")
            if finding.cure:
                lines.append(f"{'':<8} {'':<{width}}  -> {finding.cure}")
        return "\n".join([*lines, f"\n{self.problems or 'No'} problem{'' if self.problems == 1 else 's'}."])
