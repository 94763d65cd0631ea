"""The sampler against transformers' logits processors."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.engine.sampling.sampler import Generators, Sampler
from qwen25_omni_neuron.errors import EngineError

VOCABULARY = 60
IDS = st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=20)
PENALTIES = st.sampled_from([0.7, 1.0, 1.05, 2.0])
GREEDY = {"temperature": 0, "top_k": 0, "top_p": 1, "repetition_penalty": 1, "history": [0]}


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def sampler(**options):
    return Sampler(seeded(0), **{**GREEDY, **options})


@given(
    seed=st.integers(0, 1000),
    temperature=st.floats(0.2, 3),
    top_k=st.integers(0, VOCABULARY + 5),
    top_p=st.sampled_from([0, 0.1, 0.5, 0.8, 0.95, 1]),
    penalty=PENALTIES,
    history=IDS,
    forbidden=IDS,
)
def test_chances_equal_those_of_transformers(seed, temperature, top_k, top_p, penalty, history, forbidden):
    logits = 2 * torch.randn(VOCABULARY, generator=seeded(seed))
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.SuppressTokensLogitsProcessor(forbidden),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or VOCABULARY),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    expected = processors(torch.tensor([history]), logits[None].double())[0].softmax(0)
    ours = sampler(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=penalty,
        history=history,
        forbidden=forbidden,
    )
    tokens, chances = ours.candidates(ours._scores(logits))
    actual = torch.zeros_like(expected).index_put((tokens,), chances)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


@given(seed=st.integers(0, 1000), penalty=PENALTIES, history=IDS)
def test_greedy_choices_join_the_penalised_history(seed, penalty, history):
    logits = torch.randn(VOCABULARY, generator=seeded(seed))
    ours, seen = sampler(repetition_penalty=penalty, history=history), list(history)
    penalise = transformers.RepetitionPenaltyLogitsProcessor(penalty)
    for _ in range(6):
        seen.append(int(penalise(torch.tensor([seen]), logits[None].clone()).argmax()))
        assert ours(logits) == seen[-1]


def test_draws_follow_the_chances():
    ours, logits = sampler(temperature=1, top_k=2), torch.tensor([0.1, 0.2, 0.1, 0.6]).log()
    draws = [ours(logits) for _ in range(1000)]
    assert set(draws) == {1, 3}
    assert draws.count(3) == pytest.approx(750, abs=55)  # four standard deviations


def test_a_tiny_temperature_does_not_overflow():
    assert sampler(temperature=1e-300)(torch.tensor([10.0, 30.0, -5.0])) == 1


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_an_error(value):
    with pytest.raises(EngineError, match="not finite"):
        sampler()(torch.tensor([0.0, value]))


@pytest.mark.parametrize("seed", [0, -1, 2**64 - 1])
def test_a_seed_gives_three_streams_of_which_the_noise_is_torchs_own(seed):
    generators = Generators.from_seed(seed)
    text, codes, noise = (torch.rand(4, generator=each).tolist() for each in vars(generators).values())
    assert noise == torch.rand(4, generator=seeded(seed)).tolist()
    assert text != codes != noise != text
