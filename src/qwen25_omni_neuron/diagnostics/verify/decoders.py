"""Cases for the Thinker and the Talker: each bucket redoes the furthest rows that it can reach."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch

from qwen25_omni_neuron.components.buckets import SHORT_CACHE
from qwen25_omni_neuron.components.decoder.buckets import DecoderBucket
from qwen25_omni_neuron.components.decoder.runner import Run
from qwen25_omni_neuron.components.talker import graph as talker_graph
from qwen25_omni_neuron.components.thinker import graph as thinker_graph
from qwen25_omni_neuron.diagnostics.verify.cases import Case, Outputs, pinned, seeded
from qwen25_omni_neuron.diagnostics.verify.sequences import SENTENCES, Sequence, Speech, Text
from qwen25_omni_neuron.engine.model import Model

LONGEST = SHORT_CACHE + 256  # past the short cache; the reference's time on the host bounds it
SHORT = 32
DECODE_STEPS = 8
RAGGED_CHUNKS = (5, 2)


def thinker_cases(model: Model, _earlier: Outputs) -> list[Case]:
    sentences = model.prompts.tokenizer(list(SENTENCES)).input_ids
    return _cases(thinker_graph.buckets(model.settings), partial(Text, sentences=sentences))


def talker_cases(model: Model, earlier: Outputs) -> list[Case]:
    config = model.source("talker").config
    talker, codes = config.of("talker"), config.of("dit").num_codes
    states = earlier.get("states", torch.randn(SHORT, talker.embedding_size, generator=seeded(0)))
    speech = partial(Speech, states=states, config=talker, codes=codes)
    return _cases(talker_graph.buckets(model.settings), speech)


def _cases(buckets: list[DecoderBucket], sequence: Callable[[int, int], Sequence]) -> list[Case]:
    longest = min(LONGEST, max(bucket.cache_length for bucket in buckets))
    slots = reversed(range(max(bucket.batch for bucket in buckets)))
    sequences = [
        sequence(slot, min(SHORT + row, longest) if row else longest) for row, slot in enumerate(slots)
    ]

    @cache
    def fill(runner: Any) -> None:
        for each in sequences:
            _prefill(runner, each, 0, each.length)

    def ours(bucket: DecoderBucket, runner: Any) -> Outputs:
        fill(runner)
        return _redo(runner, bucket, sequences[: bucket.batch])

    # Furthest first, so that no bucket reads what the case of another has rewritten.
    return [
        Case(
            bucket.name,
            partial(_expected, bucket, sequences[: bucket.batch]),
            partial(ours, bucket),
            f"cache rows past {longest} were not exercised" if bucket.cache_length > longest else None,
        )
        for bucket in sorted(buckets, key=lambda bucket: -_cuts(bucket, sequences[0])[0])
    ]


def _cuts(bucket: DecoderBucket, sequence: Sequence) -> list[int]:
    """Where the bucket's calls begin and end."""
    lengths = [1] * DECODE_STEPS if bucket.tokens == 1 else [bucket.tokens, *RAGGED_CHUNKS]
    cuts = [min(sequence.length, bucket.cache_length)]
    for length in reversed(lengths):
        cuts.append(max(0, cuts[-1] - min(length, bucket.tokens)))
    return sorted(set(cuts))


def _expected(bucket: DecoderBucket, sequences: list[Sequence], module: Any) -> Outputs:
    def of(sequence: Sequence) -> Outputs:
        first, *ends = _cuts(bucket, sequence)
        return sequence.expected(module, slice(first, ends[-1]), [end - 1 for end in ends])

    return _joined(map(of, sequences))


def _redo(runner: Any, bucket: DecoderBucket, sequences: list[Sequence]) -> Outputs:
    rows = []
    for sequence in sequences:
        cuts = _cuts(bucket, sequence)
        # Right values left in the cache would hide a bucket that fails to write.
        _prefill(runner, sequence, cuts[0], cuts[-1], blank=True)
        rows.append([_run(runner, sequence, start, end) for start, end in pairwise(cuts)])
    calls = [pinned(runner, buckets=[bucket]).run(runs) for runs in zip(*rows, strict=True)]
    return _joined(
        {"logits": output.logits[None], **({"states": output.hidden} if len(output.hidden) else {})}
        for row in zip(*calls, strict=True)
        for output in row
    )


def _prefill(runner: Any, sequence: Sequence, start: int, end: int, blank: bool = False) -> None:
    while start < end:
        run = _run(runner, sequence, start, start + runner.chunk_length(start, end - start), blank)
        runner.run([run])
        start += len(run)


def _run(runner: Any, sequence: Sequence, start: int, end: int, blank: bool = False) -> Run:
    inputs = sequence.inputs(runner, slice(start, end))
    inputs = tuple(map(torch.zeros_like, inputs)) if blank else inputs
    return Run(sequence.slot, start, inputs, sequence.positions[:, start:end])


def _joined(parts: Iterable[Outputs]) -> Outputs:
    listed = list(parts)
    return {name: torch.cat([part[name] for part in listed]) for name in listed[0]}
