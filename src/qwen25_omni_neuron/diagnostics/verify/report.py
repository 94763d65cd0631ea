"""What `verify` found: a table for the terminal, and JSON for a bug ticket."""

import json
import math
import platform
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from qwen25_omni_neuron import __version__
from qwen25_omni_neuron.backends.cpu.host import cpu_name
from qwen25_omni_neuron.backends.neuron.sdk import FIRST_REAL_VERSIONS, devices, installed_version
from qwen25_omni_neuron.diagnostics.table import table
from qwen25_omni_neuron.diagnostics.verify.listening import Listening
from qwen25_omni_neuron.diagnostics.verify.measures import Check
from qwen25_omni_neuron.diagnostics.verify.speech.verdict import Verdict
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.errors import EngineError, InputError

PACKAGES = ("torch", "torch-xla", "transformers", *FIRST_REAL_VERSIONS)
REPEATS = "repeats"  # the output of a check that compares a graph with itself
HEADINGS = ("component", "case", "measure", "error", "reference bf16", "NxDI", "limit", "result")


@dataclass
class Result:
    """The checks of one component."""

    component: str
    checks: list[Check] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    crash: str | None = None  # the exception's class
    not_compared: str | None = None  # why a compiled component has no reference

    @property
    def status(self) -> str:
        """One of "passed", "differs", "crashed", "not_compared" and, if it is not compiled, "skipped"."""
        if self.not_compared:
            return "not_compared"
        if self.crash:
            return "crashed"
        if not self.checks:
            return "skipped"
        return "passed" if all(check.passed for check in self.checks) else "differs"


@dataclass(frozen=True)
class VerifyReport:
    """A description of the build, and each component's result."""

    build: dict[str, Any]
    results: list[Result]
    listening: Listening | None = None
    speech: Verdict | None = None

    @property
    def first_failure(self) -> str | None:
        """The earliest component in the pipeline that differs or crashed, if any."""
        return next((each.component for each in self.results if each.status in ("differs", "crashed")), None)

    @property
    def passed(self) -> bool:
        """Whether every compiled component was compared and matches, and no speech was judged worse."""
        matches = all(each.status in ("passed", "skipped") for each in self.results)
        return matches and not (self.speech and self.speech.status == "worse")

    def as_json(self) -> dict[str, Any]:
        """The object that --json prints and the report file holds."""
        components = {
            each.component: {
                "status": each.status,
                "crash": each.crash,
                "not_compared": each.not_compared,
                "caveats": each.caveats,
                "checks": list(map(_check_as_json, each.checks)),
            }
            for each in self.results
        }
        verdict = {"passed": self.passed, "first_failure": self.first_failure}
        listened = {"listen": self.listening.as_json()} if self.listening else {}
        judged = {"speech": self.speech.as_json()} if self.speech else {}
        return {**verdict, **self.build, "components": components, **listened, **judged}

    def save_and_check(self, path: Path) -> None:
        """Writes the report as JSON, then raises an error unless it passed."""
        try:
            path.write_text(json.dumps(self.as_json(), indent=1) + "\n")
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.", code="cannot_write") from error
        failed = [
            (each.component, check) for each in self.results for check in each.checks if not check.passed
        ]
        if failed and all(check.output == REPEATS for _, check in failed):
            raise EngineError(
                f"The {failed[0][0]} graph {failed[0][1].case} matches transformers alone, but its result "
                "changes among calls of other graphs, so replies may be wrong with no error. "
                f"Attach {path} to a bug ticket.",
                code="verification_failed",
            )
        if self.first_failure:
            raise EngineError(
                f"The first component that differs from transformers is {self.first_failure}. "
                f"Attach {path} to a bug ticket.",
                code="verification_failed",
            )
        if left := next((each for each in self.results if each.not_compared), None):
            raise EngineError(
                f"The {left.component} was not compared: {left.not_compared}. The rest is in {path}.",
                code="verification_incomplete",
            )
        if self.speech and self.speech.status == "worse":
            raise EngineError(
                f"{self.speech.summary}\nThe transcripts are in {path}. Attach it to a bug ticket.",
                code="verification_failed",
            )

    def __str__(self) -> str:
        rows = [HEADINGS, *(row for result in self.results for row in _rows(result))]
        notes = [f"Note: {each.component} {caveat}." for each in self.results for caveat in each.caveats]
        sections = ["\n".join([table(rows), *notes]), self.listening, self.speech]
        return "\n\n".join(filter(None, (str(each) for each in sections if each)))


def describe_build(model: Model) -> dict[str, Any]:
    """Describes the software, the machine and the settings. Paths and names may be private, and stay out."""
    versions = {package: installed_version(package) for package in PACKAGES}
    return {
        "versions": {"qwen25-omni-neuron": __version__, "python": platform.python_version(), **versions},
        "machine": {"system": platform.platform(), "cpu": cpu_name(), "neuron_devices": len(devices())},
        "checkpoint_commit": model.checkpoint.commit,
        "settings": model.manifest.settings,
        "recipes": model.manifest.components,
    }


def _check_as_json(check: Check) -> dict[str, Any]:
    error = check.error if math.isfinite(check.error) else str(check.error)  # JSON has no NaN
    limits = {"nxdi_limit": check.nxdi_limit, "limit": check.limit}
    return {**asdict(check), "error": error, **limits, "passed": check.passed}


def _rows(result: Result) -> list[tuple[str, ...]]:
    """A component's table rows: for each case, our check and NxDI's that are nearest their limits.

    Repeats that pass share a row.
    """
    rows: list[tuple[str, ...]] = []
    checks = [
        replace(each, case="each graph, against itself") if each.output == REPEATS and each.passed else each
        for each in sorted(result.checks, key=lambda each: (each.output == REPEATS) * (1 + each.passed))
    ]
    for _, group in groupby(
        checks, lambda check: (check.case, check.output == REPEATS, not check.nxdi_limit)
    ):
        rows.append(_row(result, max(group, key=lambda check: (not check.passed, check.error / check.limit))))
    outcomes = {
        "skipped": "skipped: not compiled",
        "not_compared": "NOT COMPARED",
        "crashed": f"CRASHED: {result.crash}",
    }
    if outcome := outcomes.get(result.status):
        rows.append((result.component, *["-"] * (len(HEADINGS) - 2), outcome))
    return rows


def _row(result: Result, check: Check) -> tuple[str, ...]:
    figures = (check.error, check.reference_error, check.nxdi_limit, check.limit)
    outcome = "ok" if check.passed else "DIFFERS"
    if check.passed and check.error > (check.nxdi_limit or math.inf):
        outcome = "ok, above NxDI's"
    return (
        result.component,
        check.case,
        f"{check.output}, {check.measure}",
        *("-" if figure is None else f"{figure:.1e}" for figure in figures),
        outcome,
    )
