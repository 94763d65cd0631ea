"""Cases for the Thinker and the Talker. Each bucket recomputes the last rows that its cache can hold."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qwen25_omni_neuron.backends.protocol import GraphCall
from qwen25_omni_neuron.checkpoint.config import TalkerConfig
from qwen25_omni_neuron.components.buckets import CODES_PER_CALL, MAX_ALTERNATIVES, SHORT_CACHE
from qwen25_omni_neuron.components.decoder.buckets import DecoderBucket, decoder_buckets
from qwen25_omni_neuron.components.decoder.runner import Run
from qwen25_omni_neuron.components.talker import sampling
from qwen25_omni_neuron.components.talker.graph import NO_CODE
from qwen25_omni_neuron.components.talker.runner import StepsBucket, StepsOutput, StepsRun, steps_buckets
from qwen25_omni_neuron.components.thinker.runner import ScoresBucket, ScoresRun, scores_buckets
from qwen25_omni_neuron.diagnostics.reference import decoder_of, seeded
from qwen25_omni_neuron.diagnostics.verify.cases import Case, Outputs, pinned
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.sampling.choice import choose
from qwen25_omni_neuron.layers.kv_cache import BLOCK_ROWS, blocks_for

LONGEST = SHORT_CACHE + 256  # past the short cache, yet quick enough for the reference on the host
SHORT = 32
DECODE_STEPS = 8
RAGGED_CHUNKS = (5, 2)
SHARED_ROWS = 4  # cache rows that the repeated calls read. They write only later rows.
SPEECH_TEMPERATURE = 0.9

# Prose, because trained weights are at their usual precision only on what they were trained for.
SENTENCES = (
    "The ferry leaves the harbour at seven, unless the fog is too thick. ",
    "Why does bread rise faster in a warm kitchen? ",
    "A train that covers 240 kilometres in 3 hours averages 80 kilometres an hour. ",
    "She planted beans along the fence and waited for the rain. ",
    "Describe what you see in the picture, and then what you hear.\n",
    "The moon has no air, so its sky is black even at noon. ",
    "To sort a list, split it in two, sort each half and merge them. ",
    "Nobody in the village remembered who had built the bridge.\n",
)


class DecoderInput(ABC):
    """A fixed input for one request. Both sides get it, whatever they would have predicted."""

    def __init__(self, number: int, length: int) -> None:
        self.number, self.length = number, length
        # Text, with a stretch in each 64 tokens laid out as a picture is, so that the three axes differ.
        index = torch.arange(length)
        cell = (index % 64 - 40).clamp(min=0)
        self.positions = index - cell + torch.stack([0 * cell, cell // 6, cell % 6])
        self._hidden: dict[torch.dtype, Tensor] = {}

    def blocks(self, runner: Any) -> range:
        """Its KV blocks. Sequence 0 runs backwards from the pool's last block, and the others have one."""
        first = self.number or runner.cache.blocks
        return range(first, first - blocks_for(self.length), -1)

    def hidden(self, module: Any) -> Tensor:
        """The reference's states. One pass in each precision serves every bucket."""
        if module.dtype not in self._hidden:
            output = decoder_of(module)(
                inputs_embeds=self.embedded(module)[None],
                position_ids=self.positions[:, None],
                use_cache=False,
            )
            self._hidden[module.dtype] = output.last_hidden_state[0]
        return self._hidden[module.dtype]

    @abstractmethod
    def embedded(self, module: Any) -> Tensor:
        """The input of the reference's first layer."""

    @abstractmethod
    def expected(self, module: Any, rows: slice, last_rows: list[int]) -> Outputs:
        """The reference's outputs: logits at `last_rows`, and any states at `rows`."""

    @abstractmethod
    def inputs(self, runner: Any, rows: slice) -> tuple[Tensor, ...]:
        """What our runner takes for these rows."""


class ThinkerInput(DecoderInput):
    """The Thinker's input: sentences in a random order."""

    def __init__(self, number: int, length: int, sentences: list[list[int]]) -> None:
        super().__init__(number, length)
        order = torch.randint(len(sentences), (length,), generator=seeded(number)).tolist()
        self.ids = torch.tensor([token for each in order for token in sentences[each]][:length])

    def embedded(self, module: Any) -> Tensor:
        return decoder_of(module).embed_tokens(self.ids)

    def expected(self, module: Any, rows: slice, last_rows: list[int]) -> Outputs:
        hidden = self.hidden(module)
        return {"logits": module.lm_head(hidden[last_rows]), "states": hidden[rows]}

    def inputs(self, runner: Any, rows: slice) -> tuple[Tensor, ...]:
        return (runner.embed(self.ids[rows]),)


class TalkerInput(DecoderInput):
    """The Talker's input: a prompt of Thinker states alone, and then states with codes."""

    def __init__(self, number: int, length: int, states: Tensor, config: TalkerConfig, codes: int) -> None:
        super().__init__(number, length)
        self.states = states[(torch.arange(length) + number) % len(states)]
        self.codes = torch.randint(codes, (length,), generator=seeded(number), dtype=torch.int32)
        index = torch.arange(length) % 64  # it starts over, so that every chunk has rows of each kind
        self.codes[index < 16] = NO_CODE
        self.codes[index == 16] = config.tts_codec_pad_token_id
        self.codes[index == 17] = config.tts_codec_start_token_id

    def embedded(self, module: Any) -> Tensor:
        codes = decoder_of(module).embed_tokens(self.codes.clamp(min=0)) * (self.codes != NO_CODE)[:, None]
        return module.thinker_to_talker_proj(self.states.to(module.dtype) + codes)

    def expected(self, module: Any, rows: slice, last_rows: list[int]) -> Outputs:
        return {"logits": module.codec_head(self.hidden(module)[last_rows])}

    def inputs(self, runner: Any, rows: slice) -> tuple[Tensor, ...]:
        return self.codes[rows], self.states[rows].to(runner.dtype)


def thinker_cases(model: Model, _earlier: Outputs) -> list[Case]:
    """Makes a case for each of the Thinker's buckets."""
    sentences = model.prompts.tokenizer(list(SENTENCES)).input_ids
    text = cache(partial(ThinkerInput, sentences=sentences))
    plain = _cases(decoder_buckets("thinker", model.settings), text)
    whole = text(0, min(LONGEST, model.settings.max_model_len))
    return [*plain, *(_scores_case(bucket, whole) for bucket in scores_buckets(model.settings))]


def _scores_case(bucket: ScoresBucket, text: ThinkerInput) -> Case:
    """A case of a full chunk and two short ones. Each row scores the next token and the likeliest ones."""
    cuts, next_ids = _cuts(bucket, text), text.ids.roll(-1)
    rows = slice(cuts[0], cuts[-1])

    def expected(module: Any) -> Outputs:
        logits = module.lm_head(text.hidden(module)[rows])
        logprobs = logits.float().log_softmax(-1)
        return {
            "logits": logits[[end - 1 - rows.start for end in cuts[1:]]],
            "logprobs": torch.cat(
                [logprobs.gather(1, next_ids[rows, None]), logprobs.topk(MAX_ALTERNATIVES).values], 1
            ),
        }

    def run_of(runner: Any, start: int, end: int) -> ScoresRun:
        run = _run(runner, text, start, end)
        return ScoresRun(**vars(run), next_ids=next_ids[start:end], alternatives=MAX_ALTERNATIVES)

    def ours(runner: Any) -> Outputs:
        _prefill(runner, text, 0, rows.start)
        _prefill(runner, text, rows.start, rows.stop, blank=True)
        own = pinned(runner, scores_buckets=[bucket])
        outputs = [own.run([run_of(runner, start, end)])[0] for start, end in pairwise(cuts)]
        scores = np.concatenate([each.scores for each in outputs])
        return {
            "logits": torch.stack([each.logits for each in outputs]),
            "logprobs": torch.from_numpy(np.column_stack([scores["logprob"], scores["top_logprobs"]])),
        }

    def repeatable(runner: Any) -> GraphCall:
        run = run_of(runner, SHARED_ROWS, min(SHARED_ROWS + bucket.tokens, rows.stop))
        return pinned(runner, scores_buckets=[bucket]).pack([run])

    caveat = (
        f"cache rows past {text.length} were not exercised" if bucket.cache_length > text.length else None
    )
    return Case(bucket.name, expected, ours, caveat, repeatable if rows.stop > SHARED_ROWS else None)


def talker_cases(model: Model, earlier: Outputs) -> list[Case]:
    """Makes a case for each of the Talker's buckets, from the reference Thinker's states if it has run."""
    config = model.weights.source("talker").config
    talker, codes = config.of("talker"), config.of("dit").num_codes
    states = earlier.get("states", torch.randn(SHORT, talker.embedding_size, generator=seeded(0)))
    speech = partial(TalkerInput, states=states, config=talker, codes=codes)
    steps = [_steps_case(bucket, speech) for bucket in steps_buckets(model.settings)]
    return [*_cases(decoder_buckets("talker", model.settings), speech), *steps]


def _steps_case(bucket: StepsBucket, speech: Callable[[int, int], TalkerInput]) -> Case:
    """A case of two multi-step calls on given codes. Each call's last draw must match the host sampler's."""
    longest = min(LONGEST, bucket.cache_length)
    sequences = [speech(row, _length(row, longest)) for row in range(bucket.batch)]
    starts = [range(each.length - 2 * CODES_PER_CALL, each.length, CODES_PER_CALL) for each in sequences]
    for each, calls in zip(sequences, starts, strict=True):
        each.codes[calls[0] :].clamp_(min=0)  # a row with no code would take a drawn one

    def expected(module: Any) -> Outputs:
        logits = _joined(
            each.expected(module, slice(0), [start + CODES_PER_CALL - 1 for start in calls])
            for each, calls in zip(sequences, starts, strict=True)
        )
        return {**logits, "draws": _verdict(True)}

    def ours(runner: Any) -> Outputs:
        rows = []
        for each, calls in zip(sequences, starts, strict=True):
            _prefill(runner, each, 0, calls[0])
            _prefill(runner, each, calls[0], each.length, blank=True)
            rows.append([_steps_run(runner, each, start) for start in calls])
        outputs = [pinned(runner, steps_buckets=[bucket]).run(runs) for runs in zip(*rows, strict=True)]
        pairs = list(zip(chain(*rows), chain(*zip(*outputs, strict=True)), strict=True))
        agreements = [
            _host_agrees(run, output) for run, output in pairs if len(output.codes) == CODES_PER_CALL
        ]
        return {
            "logits": torch.stack([output.logits for _, output in pairs]),
            "draws": _verdict(any(agreements) and all(agreements)),
        }

    caveat = f"cache rows past {longest} were not exercised" if bucket.cache_length > longest else None

    def repeatable(runner: Any) -> GraphCall:
        runs = [_steps_run(runner, each, SHARED_ROWS) for each in sequences]
        return pinned(runner, steps_buckets=[bucket]).pack(runs)

    return Case(bucket.name, expected, ours, caveat, repeatable)


def _length(row: int, longest: int) -> int:
    return min(SHORT + row % (BLOCK_ROWS - SHORT), longest) if row else longest


def _verdict(passed: bool) -> Tensor:
    """A yes or a no, as an output whose error can be measured."""
    return torch.tensor([[passed, not passed]], dtype=torch.float32)


def _steps_run(runner: Any, sequence: DecoderInput, start: int) -> StepsRun:
    draws = torch.rand(CODES_PER_CALL, generator=seeded(start + sequence.number)).tolist()
    penalties = np.ones(runner.config.vocab_size, np.float32)
    run = _run(runner, sequence, start, start + CODES_PER_CALL)
    return StepsRun(**vars(run), penalties=penalties, draws=draws, temperature=SPEECH_TEMPERATURE)


def _host_agrees(run: StepsRun, output: StepsOutput) -> bool:
    *earlier, last = output.codes
    scores, seen = output.logits.clone(), output.logits[earlier]
    scores[earlier] = torch.minimum(seen / sampling.REPETITION_PENALTY, seen * sampling.REPETITION_PENALTY)
    return last == choose(
        scores.numpy(), run.temperature, sampling.TOP_K, sampling.TOP_P, lambda: run.draws[-1]
    )


def _cases(buckets: list[DecoderBucket], sequence: Callable[[int, int], DecoderInput]) -> list[Case]:
    longest = min(LONGEST, max(bucket.cache_length for bucket in buckets))
    sequences = [sequence(row, _length(row, longest)) for row in range(max(each.batch for each in buckets))]

    @cache
    def fill(runner: Any) -> None:
        for each in sequences:
            _prefill(runner, each, 0, each.length)

    def ours(bucket: DecoderBucket, runner: Any) -> Outputs:
        fill(runner)
        return _redo(runner, bucket, sequences[: bucket.batch])

    def repeatable(bucket: DecoderBucket, runner: Any) -> GraphCall:
        ends = [min(SHARED_ROWS + bucket.tokens, bucket.cache_length, each.length) for each in sequences]
        runs = [_run(runner, each, SHARED_ROWS, end) for each, end in zip(sequences, ends, strict=True)]
        return pinned(runner, buckets=[bucket]).pack(runs[: bucket.batch])

    # Furthest first, so that no bucket reads what the case of another has rewritten.
    return [
        Case(
            bucket.name,
            partial(_expected, bucket, sequences[: bucket.batch]),
            partial(ours, bucket),
            f"cache rows past {longest} were not exercised" if bucket.cache_length > longest else None,
            partial(repeatable, bucket) if bucket.cache_length > SHARED_ROWS else None,
        )
        for bucket in sorted(buckets, key=lambda bucket: -_cuts(bucket, sequences[0])[0])
    ]


def _cuts(bucket: DecoderBucket, sequence: DecoderInput) -> list[int]:
    """Where the bucket's calls begin and end."""
    lengths = [1] * DECODE_STEPS if bucket.tokens == 1 else [bucket.tokens, *RAGGED_CHUNKS]
    cuts = [min(sequence.length, bucket.cache_length)]
    for length in reversed(lengths):
        cuts.append(max(0, cuts[-1] - min(length, bucket.tokens)))
    return sorted(set(cuts))


def _expected(bucket: DecoderBucket, sequences: list[DecoderInput], module: Any) -> Outputs:
    def of(sequence: DecoderInput) -> Outputs:
        first, *ends = _cuts(bucket, sequence)
        return sequence.expected(module, slice(first, ends[-1]), [end - 1 for end in ends])

    return _joined(map(of, sequences))


def _redo(runner: Any, bucket: DecoderBucket, sequences: list[DecoderInput]) -> Outputs:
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


def _prefill(runner: Any, sequence: DecoderInput, start: int, end: int, blank: bool = False) -> None:
    while start < end:
        run = _run(runner, sequence, start, start + runner.chunk_length(start, end - start), blank)
        runner.run([run])
        start += len(run)


def _run(runner: Any, sequence: DecoderInput, start: int, end: int, blank: bool = False) -> Run:
    inputs = sequence.inputs(runner, slice(start, end))
    inputs = tuple(map(torch.zeros_like, inputs)) if blank else inputs
    return Run(sequence.blocks(runner), start, inputs, sequence.positions[:, start:end])


def _joined(parts: Iterable[Outputs]) -> Outputs:
    listed = list(parts)
    return {name: torch.cat([part[name] for part in listed]) for name in listed[0]}
