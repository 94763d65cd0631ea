"""Decides from transcripts which speech is clearly worse than the reference's. It runs no model itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from qwen25_omni_neuron.diagnostics.verify.speech.cases import SpeechCase, Utterance
from qwen25_omni_neuron.diagnostics.verify.speech.error_rate import (
    can_be_scored,
    count_errors,
    normalized_words,
)
from qwen25_omni_neuron.diagnostics.verify.speech.texts import Language
from qwen25_omni_neuron.engine.outputs import Samples

Ear = Callable[[Samples, Language], str]
Speaker = Callable[[SpeechCase, Language, str, int], Utterance]  # takes a text and a seed

MOST_REFERENCE_ERRORS = 0.25  # past this rate, the reference is not understood
FACTOR, MARGIN = 1.5, 0.10  # a case's limit is FACTOR times the reference's rate, plus MARGIN
SEEDS = (0, 1)  # a case must be over its limit with each, because the Talker samples


@dataclass(frozen=True, eq=False)
class Scored:
    """An utterance and its transcript."""

    utterance: Utterance
    transcript: str

    @property
    def words(self) -> int:
        """The number of words, or Chinese characters, that the model wrote."""
        return len(normalized_words(self.utterance.text))

    @property
    def errors(self) -> int:
        """The transcript's errors against that text."""
        return count_errors(self.utterance.text, self.transcript)


@dataclass
class Judgement:
    """The result of one case, or of the reference, in one language."""

    language: Language
    case: SpeechCase | None = None  # None for the reference
    limit: float = MOST_REFERENCE_ERRORS
    attempts: list[list[Scored]] = field(default_factory=list)  # one for each seed that was needed
    not_judged: str | None = None  # the reason

    @property
    def name(self) -> str:
        """The case's name, or "reference"."""
        return self.case.name if self.case else "reference"

    @property
    def rates(self) -> list[float]:
        """Each attempt's error rate, over all its words."""
        return [sum(s.errors for s in each) / sum(s.words for s in each) for each in self.attempts if each]

    @property
    def status(self) -> str:
        """One of "passed", "worse" and "not_judged"."""
        if self.not_judged:
            return "not_judged"
        return "worse" if min(self.rates) > self.limit else "passed"


def judge_reference(speak: Callable[[str], Utterance], ear: Ear, language: Language) -> Judgement:
    """Scores the reference's short texts, and stops once its error rate is sure to exceed the limit."""
    scored: list[Scored] = []
    judgement, texts = Judgement(language, attempts=[scored]), language.short_texts
    for index, text in enumerate(texts):
        utterance = speak(text)
        if not can_be_scored(utterance.text, text):
            judgement.not_judged = "transformers did not reply with the sentence"
            break
        scored.append(Scored(utterance, ear(utterance.sound, language)))
        words = sum(each.words for each in scored) + len(normalized_words(" ".join(texts[index + 1 :])))
        if sum(each.errors for each in scored) > judgement.limit * words:
            judgement.not_judged = "the model did not understand transformers' speech"
            break
    return judgement


def judge_case(case: SpeechCase, speak: Speaker, ear: Ear, reference: Judgement) -> Judgement:
    """Scores a case in `reference`'s language. A case that is over its limit is retried with another seed."""
    language, texts = reference.language, case.texts(reference.language)
    judgement = Judgement(language, case, limit=_limit(case, reference))
    for seed in SEEDS:
        replies = [(speak(case, language, text, seed), text) for text in texts]
        if case.kind == "chat":  # the reference answered this very prompt, so another reply is a fault
            usable = [
                each if can_be_scored(each.text, text) else replace(each, text=text) for each, text in replies
            ]
        else:
            usable = [each for each, text in replies if can_be_scored(each.text, text)]
        if reason := _why_not_covered(case, language, usable):
            judgement.not_judged = reason
            break
        judgement.attempts.append([Scored(each, ear(each.sound, language)) for each in usable])
        if judgement.status == "passed":
            break
    return judgement


def _limit(case: SpeechCase, reference: Judgement) -> float:
    # A transcriber may add a few words to each transcript. They weigh little in a long transcript, so the
    # reference's insertions do not raise the long reply's limit.
    (scored,), insertions = reference.attempts, case.kind != "long-reply"
    errors = sum(count_errors(each.utterance.text, each.transcript, insertions) for each in scored)
    return FACTOR * errors / sum(each.words for each in scored) + MARGIN


def _why_not_covered(case: SpeechCase, language: Language, usable: Sequence[Utterance]) -> str | None:
    if 2 * len(usable) <= len(case.texts(language)):
        other = ", and may have called the tool" if case.kind == "tools" else ""
        return f"the model wrote too little {language.name}{other}"
    if case.kind == "long-reply" and any(each.passages < 2 for each in usable):
        return "the reply fitted one passage"
    return None
