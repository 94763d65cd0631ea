"""The sampler against transformers' logits processors."""

from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from qwen25_omni_neuron.engine.sampling import choice
from qwen25_omni_neuron.engine.sampling.sampler import Generators, Sampler
from qwen25_omni_neuron.errors import EngineError

VOCABULARY = 60
IDS = st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=20)
PENALTIES = st.sampled_from([0.7, 1.0, 1.05, 2.0])
GREEDY = {"temperature": 0, "top_k": 0, "top_p": 1, "repetition_penalty": 1, "history": [0]}


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def sampler(vocabulary=VOCABULARY, **options):
    return Sampler(seeded(0), vocabulary, **{**GREEDY, **options})


def chances_of_transformers(
    logits, temperature, top_k, top_p, repetition_penalty=1.0, history=(0,), forbidden=()
):
    """In float64 after the penalty. Which of several equal scores top-p keeps is arbitrary there."""
    ids = torch.tensor([list(history)])
    scores = transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty)(ids, logits[None].clone())
    processors = transformers.LogitsProcessorList(
        [
            transformers.SuppressTokensLogitsProcessor(list(forbidden)),
            transformers.TemperatureLogitsWarper(float(temperature)),
            transformers.TopKLogitsWarper(top_k or len(logits)),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    chances = processors(ids, scores.double())[0].softmax(0).numpy()
    scores[0, list(forbidden)] = -torch.inf
    by_id = np.empty_like(chances)
    by_id[np.argsort(-scores[0].numpy(), kind="stable")] = np.sort(chances)[::-1]
    return by_id


def logits_of(shape, size, seed):
    noise = torch.randn(size, generator=seeded(seed))
    # The comb hides its high scores from a strided sample, or shows it nothing else.
    comb = noise + (6 if seed % 2 else -6) * (torch.arange(size) % choice.STRIDE == 0)
    shapes = {"flat": noise / 100, "normal": 2 * noise, "peaked": 30 * noise, "comb": comb}
    tied = {"ties": (2 * noise).round(), "mostly zero": noise * (noise.abs() > 2), "equal": torch.zeros(size)}
    return (shapes | tied)[shape]


SHAPES = st.sampled_from(["flat", "normal", "peaked", "comb", "ties", "mostly zero", "equal"])
TEMPERATURES = st.sampled_from([1e-3, 0.3, 0.9, 1, 3, 1e3])
# Not round, or equal chances would add up to exactly top_p, where rounding decides.
TOP_PS = st.sampled_from([0, 1.1e-6, 0.0113, 0.1037, 0.5011, 0.8009, 0.99913, 1])


@given(
    seed=st.integers(0, 1000),
    shape=SHAPES,
    temperature=TEMPERATURES,
    top_k=st.integers(0, VOCABULARY + 5),
    top_p=TOP_PS,
    penalty=PENALTIES,
    history=IDS,
    forbidden=IDS,
)
def test_each_of_few_tokens_gets_the_share_of_draws_that_transformers_gives_it(
    seed, shape, temperature, top_k, top_p, penalty, history, forbidden
):
    logits = logits_of(shape, VOCABULARY, seed)
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"repetition_penalty": penalty, "history": history, "forbidden": forbidden}
    chances = chances_of_transformers(logits, **options)
    ends = chances.cumsum()
    for token in np.flatnonzero(chances > 1e-8):
        for draw in (ends[token] - chances[token] + 1e-9, ends[token] - 1e-9):
            with mock.patch.object(Sampler, "_draw", side_effect=[draw]):
                assert sampler(**options)(logits) == token


def assert_drawn_by(chances, tokens):
    """No barred token, and the Kolmogorov-Smirnov test at one in a million, by id and by rank."""
    counts = np.bincount(tokens, minlength=len(chances))
    assert not counts[chances == 0].any()
    for order in (slice(None), np.argsort(-chances, kind="stable")):
        assert abs((counts / len(tokens) - chances)[order].cumsum()).max() < 2.7 / len(tokens) ** 0.5


@settings(max_examples=60)
@given(
    seed=st.integers(0, 1000),
    shape=SHAPES,
    temperature=TEMPERATURES,
    top_k=st.sampled_from([0, 0, 0, 1, 40, 700, 1500, 3000]),
    top_p=TOP_PS,
)
def test_draws_among_many_tokens_follow_transformers(seed, shape, temperature, top_k, top_p):
    logits, draw = logits_of(shape, 4001, seed), np.random.default_rng(seed).random
    tokens = [choice.choose(logits.numpy(), temperature, top_k, top_p, draw) for _ in range(400)]
    assert_drawn_by(chances_of_transformers(logits, temperature, top_k, top_p), tokens)


@settings(max_examples=30)
@given(seed=st.integers(0, 1000), shape=SHAPES, top_k=st.sampled_from([0, 5, 8]), top_p=TOP_PS)
def test_drawing_again_gives_exactly_the_chances_of_transformers(seed, shape, top_k, top_p):
    """Follows every branch of the draws, on a vocabulary small enough for that."""
    logits, actual = logits_of(shape, 9, seed), np.zeros(9)

    def explore(path, chance):
        def draw(weights, *_):
            if (index := next(replay, None)) is not None:
                return index
            for index in np.flatnonzero(weights):
                explore([*path, index], chance * float(weights[index] / weights.sum()))
            raise StopIteration

        replay = iter(path)
        with mock.patch.object(choice, "_draw", draw), suppress(StopIteration):
            actual[choice.choose(logits.numpy(), 0.9, top_k, top_p, float)] += chance

    with mock.patch.object(choice, "FEW", 0):
        explore([], 1)
    np.testing.assert_allclose(actual, chances_of_transformers(logits, 0.9, top_k, top_p), atol=1e-6)


@given(seed=st.integers(0, 1000), shape=SHAPES, size=st.integers(20_000, 40_000), rank=st.integers(1, 20_000))
def test_top_ks_threshold_is_exact_whatever_the_sample_suggests(seed, shape, size, rank):
    logits = logits_of(shape, size, seed)
    assert choice._nth_highest(logits.numpy(), rank) == logits.topk(rank, sorted=False).values.min()


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (0, 0.9), (0, 0.05), (50, 0.9), (100_000, 0.5)])
def test_the_real_vocabulary_with_a_long_history_is_never_sorted(top_k, top_p):
    logits, history = logits_of("normal", 152_064, 0), range(0, 152_064, 5)
    options = {"temperature": 0.9, "top_k": top_k, "top_p": top_p, "repetition_penalty": 2.0}
    first = sampler(len(logits), **options, history=history)
    with mock.patch.object(choice, "_among_few", wraps=choice._among_few) as sorts:
        scores = first._scores(logits.numpy())
        tokens = [choice.choose(scores, 0.9, top_k, top_p, first._draw) for _ in range(200)]
    assert all(len(call.args[0]) <= choice.FEW for call in sorts.call_args_list)
    assert_drawn_by(chances_of_transformers(logits, **options, history=history), tokens)


@given(seed=st.integers(0, 1000), penalty=PENALTIES, history=IDS)
def test_greedy_choices_join_the_penalised_history(seed, penalty, history):
    logits = torch.randn(VOCABULARY, generator=seeded(seed))
    ours, seen = sampler(repetition_penalty=penalty, history=history), list(history)
    penalise = transformers.RepetitionPenaltyLogitsProcessor(penalty)
    for _ in range(6):
        seen.append(int(penalise(torch.tensor([seen]), logits[None].clone()).argmax()))
        assert ours(logits) == seen[-1]


def test_draws_follow_the_chances():
    ours, logits = sampler(4, temperature=1, top_k=2), torch.tensor([0.1, 0.2, 0.1, 0.6]).log()
    draws = [ours(logits) for _ in range(1000)]
    assert set(draws) == {1, 3}
    assert draws.count(3) == pytest.approx(750, abs=55)  # four standard deviations


@pytest.mark.parametrize("size", [3, 3000])
def test_extreme_temperatures_do_not_overflow(size):
    logits = torch.arange(size, dtype=torch.float32)
    assert sampler(size, temperature=1e-320)(logits) == size - 1
    hot = sampler(size, temperature=1e300, forbidden=range(2, size))
    assert {hot(logits) for _ in range(30)} == {0, 1}


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_an_error(value):
    with pytest.raises(EngineError, match="not finite"):
        sampler(2)(torch.tensor([0.0, value]))


@pytest.mark.parametrize("seed", [0, -1, 2**64 - 1])
def test_a_seed_gives_three_streams_of_which_the_noise_is_torchs_own(seed):
    generators = Generators.from_seed(seed)
    text, codes, noise = (torch.rand(4, generator=each).tolist() for each in vars(generators).values())
    assert noise == torch.rand(4, generator=seeded(seed)).tolist()
    assert text != codes != noise != text
