"""What the judging found: a table, a summary, and JSON for the report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from qwen25_omni_neuron.components.protocol import Settings
from qwen25_omni_neuron.diagnostics.table import table
from qwen25_omni_neuron.diagnostics.verify.speech.cures import cure_for
from qwen25_omni_neuron.diagnostics.verify.speech.judging import SEEDS, Judgement, Scored
from qwen25_omni_neuron.engine.outputs import Samples

HEADINGS = ("speech", "language", "error rate", "reference", "limit", "result")
NO_REFERENCE = (
    "That is expected of a stand-in's random weights. With Qwen's it is a fault, so read the report's "
    "transcripts, and attach it to a bug ticket"
)


@dataclass(frozen=True)
class Verdict:
    """The judgements of the reference in each language, and of each case where the reference passed."""

    settings: Settings
    judgements: Sequence[Judgement] = ()
    obstacle: str | None = None  # why the judging could not start
    notes: Sequence[str] = ()

    @property
    def status(self) -> str:
        """One of "passed", "worse", "partly_judged" and "not_judged"."""
        found = {each.status for each in self.judgements if each.case}
        if "worse" in found:
            return "worse"
        if "passed" not in found:
            return "not_judged"
        return "partly_judged" if any(each.not_judged for each in self.judgements) else "passed"

    @property
    def summary(self) -> str:
        """The verdict in a few sentences, with what avoids each fault."""
        if self.status == "worse":
            named = defaultdict[str | None, list[Judgement]](list)
            for each in self.judgements:
                named[self._cure(each)].append(each)
            faults = [f"{_names(worse)}. {cure}" for cure, worse in named.items() if cure]
            return "\n  ".join(["This speech is clearly worse than transformers':", *faults])
        if self.status == "not_judged":
            reasons = ", and ".join(dict.fromkeys(str(each.not_judged) for each in self.judgements))
            return f"Cannot judge the speech: {self.obstacle or f'{reasons}. {NO_REFERENCE}'}."
        retried = [each for each in self.judgements if len(each.attempts) > 1]
        second = f" These passed only with the second seed: {_names(retried)}." if retried else ""
        if left := [each for each in self.judgements if each.not_judged]:
            return (
                f"The speech was judged only in part, without {_names(left)}. "
                f"None of the rest is clearly worse than transformers'.{second}"
            )
        return f"No speech is clearly worse than transformers'.{second}"

    def sounds(self) -> Iterator[tuple[str, Samples]]:
        """Yields each sound that was scored, with its name in the report."""
        for judgement in self.judgements:
            for name, scored in _named_utterances(judgement):
                yield name, scored.utterance.sound

    def as_json(self) -> dict[str, Any]:
        """The report's `speech`."""
        cases = [
            {
                "case": each.name,
                "language": each.language.code,
                "status": each.status,
                "error_rates": each.rates,
                "limit": each.limit,
                "not_judged": each.not_judged,
                "cure": self._cure(each),
                "utterances": {name: _as_json(scored) for name, scored in _named_utterances(each)},
            }
            for each in self.judgements
        ]
        return {"status": self.status, "summary": self.summary, "notes": list(self.notes), "cases": cases}

    def __str__(self) -> str:
        rows = [table([HEADINGS, *map(self._row, self.judgements)])] if self.judgements else []
        return "\n".join([*rows, *(f"Note: {each}." for each in self.notes)])

    def _cure(self, judgement: Judgement) -> str | None:
        return cure_for(judgement, self.judgements, self.settings) if judgement.status == "worse" else None

    def _row(self, judgement: Judgement) -> tuple[str, ...]:
        language = judgement.language
        reference = next(each for each in self.judgements if each.language == language and not each.case)
        rates = ", then ".join(f"{rate:.1%}" for rate in judgement.rates)
        results = {
            "passed": "ok" if judgement.case else "understood",
            "worse": "WORSE",
            "not_judged": f"NOT JUDGED: {judgement.not_judged}",
        }
        return (
            judgement.name,
            language.name,
            f"{language.measure} {rates}" if rates else "-",
            f"{reference.rates[0]:.1%}" if judgement.case else "-",
            f"{judgement.limit:.1%}",
            results[judgement.status],
        )


def _names(judgements: Sequence[Judgement]) -> str:
    """Lists cases with their languages. A reference stands for its whole language."""
    languages = defaultdict[str, list[str]](list)
    for each in judgements:
        languages[each.name if each.case else "every case"].append(each.language.name)
    return ", ".join(f"{name} in {' and '.join(each)}" for name, each in languages.items())


def _named_utterances(judgement: Judgement) -> Iterator[tuple[str, Scored]]:
    for seed, attempt in zip(SEEDS, judgement.attempts, strict=False):
        for number, scored in enumerate(attempt, 1):
            yield f"{judgement.name}-{judgement.language.code}-{number}-seed{seed}", scored


def _as_json(scored: Scored) -> dict[str, Any]:
    return {
        "text": scored.utterance.text,
        "transcript": scored.transcript,
        "errors": scored.errors,
        "words": scored.words,
    }
