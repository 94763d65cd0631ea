"""Decides which results of an earlier run are still valid, so that their lines need not run again."""

from collections import Counter
from itertools import zip_longest
from pathlib import Path

from qwen25_omni_neuron.errors import OmniError
from qwen25_omni_neuron.serving.batch.fingerprints import Fingerprints
from qwen25_omni_neuron.serving.batch.input import Requests
from qwen25_omni_neuron.serving.batch.summary import Summary, body_of, counted, cut_json_warning
from qwen25_omni_neuron.serving.responses.input import Json

# Why a result is replaced.
_REQUEST, _MODEL, _FILE = "a changed request", "a changed model", "a changed file"
_CUT_JSON = "JSON that was cut short"
_REPLACED = (_REQUEST, _MODEL, _FILE, _CUT_JSON)
# Why one is kept with no check.
_NO_LINE = "the input, or this shard of it, has no line with the same custom_id"
_NO_FINGERPRINT = (
    "an earlier release did not record the request and the model. If one has changed, use a new output file"
)
_UNREADABLE = "a file that was used cannot be read now"


class Review:
    """Compares stored successes with the lines and the model of this run, and counts what it finds."""

    def __init__(self, requests: Requests, fingerprints: Fingerprints, summary: Summary) -> None:
        self._requests, self._fingerprints, self._summary = requests, fingerprints, summary
        self._findings = Counter[str | None]()

    def keeps(self, result: Json) -> bool:
        """Whether a stored success stays, so that its line is not run. If so, it joins the summary."""
        finding = self._finding(result)
        self._findings[finding] += 1
        if finding in _REPLACED:
            return False
        self._summary.add(result)
        return True

    def report(self, replaced: Path) -> list[str]:
        """Sentences about the results that were moved to `replaced`, and those that could not be checked."""
        return [
            f"Moved {counted(count, 'result')} to {replaced}, because of {finding}."
            if finding in _REPLACED
            else f"Kept {counted(count, 'result')} unchecked, because {finding}."
            for finding, count in self._findings.items()
            if finding
        ]

    def _finding(self, result: Json) -> str | None:
        request, stored = self._requests.find(result["custom_id"]), result.get("fingerprint")
        if request is None:
            return _NO_LINE
        if not isinstance(stored, dict):  # older outputs have none, and stored cut JSON as a success
            return _CUT_JSON if cut_json_warning(body_of(result)) else _NO_FINGERPRINT
        try:
            now = self._fingerprints.of(request)
        except OmniError:  # the speech weights cannot be read, so a rerun could only fail
            return _UNREADABLE
        if now["request"] != stored.get("request"):
            return _REQUEST
        if now["model"] != stored.get("model"):
            return _MODEL
        files = zip_longest(now["files"], stored.get("files", ()))
        if any(new not in (None, old) for new, old in files):
            return _FILE
        return _UNREADABLE if None in now["files"] else None
